// Built once for each instruction set, as a kernel is.
#include "probe.h"

#include "cpu/kernel_rows.h"
#include "cpu/simd.h"

namespace treadle::test::TREADLE_ISA {
namespace {

using namespace cpu;

template <class Function>
void map(float* values, int64_t count) {
  for (int64_t at = 0; at < count; at += lanes) store(values + at, Function{}(load(values + at)));
}

template <class Function>
void change_rows(float* floats) {
  Vec rows[lanes];
  for (int64_t row = 0; row < lanes; ++row) rows[row] = load(floats + row * lanes);
  Function{}(rows);
  for (int64_t row = 0; row < lanes; ++row) store(floats + row * lanes, rows[row]);
}

constexpr auto exp_of = [](Vec x) { return cpu::exp(x); };
constexpr auto exp2_of = [](Vec x) { return cpu::exp2(x); };
constexpr auto tanh_of = [](Vec x) { return cpu::tanh(x); };
constexpr auto transpose_rows = [](Vec* rows) { transpose(rows); };
constexpr auto add_rows = [](Vec* rows) { rows[0] = reduce_add_each(rows); };

}  // namespace

extern constexpr Probe probe{.name = TREADLE_QUOTE_VALUE(TREADLE_ISA),
                             .target = Target::TREADLE_ISA,
                             .lanes = lanes,
                             .exp = map<decltype(exp_of)>,
                             .exp2 = map<decltype(exp2_of)>,
                             .tanh = map<decltype(tanh_of)>,
                             .transpose = change_rows<decltype(transpose_rows)>,
                             .reduce_add_each = change_rows<decltype(add_rows)>,
                             .read_floats = read_floats,
                             .write_floats = write_floats};

}  // namespace treadle::test::TREADLE_ISA
