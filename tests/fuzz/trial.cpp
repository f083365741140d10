#include "trial.h"

#include <array>
#include <cstring>
#include <stdexcept>
#include <string>

namespace treadle::fuzz {
namespace {

class Trial {
 public:
  Trial(const Recipe& recipe, Call& call, treadle_context* context)
      : recipe_(recipe), call_(call), context_(context), kernel_(any_kernel()) {
    args_ = recipe.make(call);
  }

  Outcome run() {
    set_kernel(kernel_);
    const treadle_status planned = plan();
    const bool was_declined = planned == TREADLE_UNSUPPORTED && kernel_ != nullptr;
    expect(planned == TREADLE_OK || was_declined || !call_.is_valid(), "a valid call has no plan");

    // A kernel is looked up after every check of the arguments, so this runs only those.
    if (!call_.can_run()) set_kernel("absent");
    const treadle_status status = launch();
    if (status != TREADLE_OK) {
      expect(!call_.is_valid() || !call_.can_run() || was_declined, "a valid call was refused");
      return planned == TREADLE_OK && !call_.can_run() ? Outcome::planned : Outcome::refused;
    }
    expect(planned == TREADLE_OK, "a call ran that has no plan");
    const bool has_written = call_.arena().has_changed();
    call_.remember_outputs();
    expect(!call_.arena().has_changed(), "it wrote outside its outputs");
    return has_written ? Outcome::written : Outcome::planned;
  }

 private:
  void expect(bool holds, const char* otherwise) const {
    if (holds) return;
    throw std::logic_error(std::string(recipe_.name) + ": " + otherwise +
                           "; the last error is: " + treadle_last_error());
  }

  const char* any_kernel() {
    std::vector<const char*> names;
    for (const char* name = nullptr;; names.push_back(name)) {
      treadle_kernel_name(context_, recipe_.name, names.size(), &name);
      if (name == nullptr) break;
    }
    expect(!names.empty(), "it has no kernels");
    return call_.one_in(2) ? names[call_.below(std::ssize(names))] : nullptr;
  }

  // Every struct of arguments opens with its size and the kernel's name.
  void set_kernel(const char* name) {
    size_t size = 0;
    if (args_ != nullptr) std::memcpy(&size, args_, sizeof size);
    if (size < sizeof size + sizeof name) return;
    std::memcpy(static_cast<std::byte*>(args_) + sizeof size, &name, sizeof name);
  }

  // A failure must explain itself, and write nothing in the arena.
  template <class Function>
  treadle_status checked(const Function& function) {
    treadle_kernel_name(nullptr, nullptr, 0, nullptr);  // replaces the last message
    call_.arena().remember();
    const treadle_status status = function();
    if (status == TREADLE_OK) return status;
    const std::string opening = std::string(recipe_.operation) + ": ";
    const std::string_view message = treadle_last_error();
    expect(status <= TREADLE_WORKSPACE_TOO_SMALL, "it failed from within");
    expect(message.starts_with(opening) && message != opening, "it failed without a message");
    expect(!call_.arena().has_changed(), "it failed after writing");
    return status;
  }

  treadle_status plan() {
    std::vector<treadle_verdict> verdicts(call_.below(4));
    treadle_plan plan{.struct_size = sizeof plan,
                      .verdicts = verdicts.data(),
                      .verdict_capacity = verdicts.size()};
    const treadle_status status = checked([&] { return recipe_.plan(context_, args_, &plan); });
    if (status != TREADLE_OK) return status;
    expect(!call_.arena().has_changed(), "planning wrote");
    expect(plan.workspace_bytes <= plan.workspace_bound, "its workspace passes the bound");
    expect(plan.workspace_bytes <= PTRDIFF_MAX, "its workspace's size has wrapped around");
    workspace_bytes_ = plan.workspace_bytes;
    return status;
  }

  treadle_status launch() {
    const treadle_launch* given = nullptr;
    std::span<std::byte> workspace;
    if (call_.can_run() && (workspace_bytes_ > 0 || call_.one_in(2))) {
      const size_t bytes = call_.goes_wrong() ? call_.below(256) : workspace_bytes_;
      workspace = call_.arena().allocate(bytes, call_.goes_wrong() ? call_.below(256) : 0);
      given =
          call_.sealed(treadle_launch{sizeof(treadle_launch), nullptr, workspace.data(), bytes});
    }
    const treadle_status status = checked([&] { return recipe_.run(context_, args_, given); });
    if (!workspace.empty()) call_.arena().remember(workspace);
    return status;
  }

  const Recipe& recipe_;
  Call& call_;
  treadle_context* context_;
  const char* kernel_;
  void* args_ = nullptr;
  size_t workspace_bytes_ = 0;
};

treadle_context* create_context(int64_t threads) {
  const treadle_context_options options{sizeof options, threads};
  treadle_context* context = nullptr;
  if (treadle_context_create({TREADLE_CPU, 0}, &options, &context) != TREADLE_OK) {
    throw std::runtime_error(treadle_last_error());
  }
  return context;
}

}  // namespace

const std::vector<Recipe>& recipes() {
  static const std::vector all = [] {
    std::vector<Recipe> list;
    for (const auto& family : {attention_recipes(), product_recipes(), rowwise_recipes()}) {
      list.insert(list.end(), family.begin(), family.end());
    }
    return list;
  }();
  return all;
}

Outcome try_call(const Recipe& recipe, std::span<const uint8_t> bytes, treadle_context* context,
                 treadle_device device) {
  Call call(bytes, device);
  return Trial(recipe, call, context).run();
}

treadle_context* cpu_context(bool has_threads) {
  static const std::array contexts{create_context(1), create_context(3)};
  return contexts.at(has_threads ? 1 : 0);
}

}  // namespace treadle::fuzz
