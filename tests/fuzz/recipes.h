// How to make up a call of each operation.
#pragma once

#include <span>

#include "call.h"

namespace treadle::fuzz {

struct Recipe {
  const char* name;       // under which its kernels are listed
  const char* operation;  // with which its messages open
  void* (*make)(Call&);   // gives the arguments' struct
  treadle_status (*plan)(treadle_context*, const void*, treadle_plan*);
  treadle_status (*run)(treadle_context*, const void*, const treadle_launch*);
};

std::vector<Recipe> attention_recipes();
std::vector<Recipe> product_recipes();
std::vector<Recipe> rowwise_recipes();

template <class Args>
Args defaults(void (*init)(Args*, size_t)) {
  Args args;
  init(&args, sizeof args);
  return args;
}

template <class Args>
void choose_gating(Call& call, Args& args) {
  args.activation = call.option(call.between(1, TREADLE_ACTIVATION_SWIGLU_OAI));
  args.alpha = call.real(args.alpha);
  args.limit = call.real(args.limit);
}

template <auto make, auto plan, auto run>
Recipe recipe(const char* name, const char* operation) {
  using Args = std::invoke_result_t<decltype(make), Call&>;
  return {name, operation, [](Call& call) -> void* { return call.sealed(make(call)); },
          [](treadle_context* context, const void* args, treadle_plan* planned) {
            return plan(context, static_cast<const Args*>(args), planned);
          },
          [](treadle_context* context, const void* args, const treadle_launch* launch) {
            return run(context, static_cast<const Args*>(args), launch);
          }};
}

// `make` is a function that gives the arguments of treadle_`operation`.
#define TREADLE_RECIPE(make, operation) \
  recipe<make, treadle_##operation##_plan, treadle_##operation>(#make, #operation)

}  // namespace treadle::fuzz
