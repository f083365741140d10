#include "matmul/problem.h"

#include <algorithm>
#include <utility>

namespace treadle::matmul {
namespace {

bool continues(const Axis& outer, const Axis& inner) {
  return outer.stride == inner.stride * inner.size;
}

// Makes `kept` cover `other` too, if one stride for each tensor can walk both.
bool absorb(Axis& kept, const Axis& other) {
  if (kept.size == 1 || continues(kept, other)) {
    kept.stride = other.stride;
  } else if (!continues(other, kept)) {
    return false;
  }
  kept.size *= other.size;
  return true;
}

void join_axes(Batch& batch) {
  for (int kept = 0; kept < batch.rank; ++kept) {
    for (int other = kept + 1; other < batch.rank; ++other) {
      if (!absorb(batch.axes[kept], batch.axes[other])) continue;
      batch.remove(other);
      other = kept;  // the longer axis may now reach one that it did not
    }
  }
}

// Offers `kept` the axes on which `operand` repeats, largest first, since a size of 1 takes any.
void absorb_repeats(Axis& kept, Batch& batch, int64_t Offsets::*operand) {
  while (true) {
    int best = -1;
    for (int index = 0; index < batch.rank; ++index) {
      const Axis& axis = batch.axes[index];
      Axis trial = kept;
      if (axis.stride.*operand != 0 || !absorb(trial, axis)) continue;
      if (best < 0 || axis.size >= batch.axes[best].size) best = index;
    }
    if (best < 0) return;
    absorb(kept, batch.remove(best));
  }
}

}  // namespace

void Batch::push(const Axis& axis) {
  if (axis.size != 1) axes.at(rank++) = axis;
}

void Batch::push_runs(int64_t a_size, int64_t b_size, const Offsets& stride) {
  const int64_t runs = std::min(a_size, b_size);
  const int64_t a_step = a_size / runs;
  const int64_t b_step = b_size / runs;
  const int64_t length = a_step * b_step;
  push({runs, {stride.a * a_step, stride.b * b_step, stride.out * length}});
  push({length, {a_step > 1 ? stride.a : 0, b_step > 1 ? stride.b : 0, stride.out}});
}

Axis Batch::remove(int axis) {
  const Axis removed = axes.at(axis);
  std::shift_left(axes.begin() + axis, axes.begin() + rank, 1);
  axes.at(--rank) = {};
  return removed;
}

Problem Problem::transposed() const {
  Problem result = *this;
  std::swap(result.first.rows, result.first.columns);
  result.first.a = first.b.transposed();
  result.first.b = first.a.transposed();
  result.first.out = first.out.transposed();
  result.first.epilogue.bias = first.epilogue.bias.transposed();
  for (Axis& axis : result.batch.axes) std::swap(axis.stride.a, axis.stride.b);
  return result;
}

void Problem::fold() {
  join_axes(batch);

  // A bias that varies along an axis would have to start again in its middle.
  if (first.epilogue.bias.row_stride == 0) {
    Axis rows{first.rows, {.a = first.a.row_stride, .out = first.out.row_stride}};
    absorb_repeats(rows, batch, &Offsets::b);
    first.rows = rows.size;
    first.a.row_stride = rows.stride.a;
    first.out.row_stride = rows.stride.out;
  }
  if (first.epilogue.bias.column_stride == 0 && !first.is_gated) {
    Axis columns{first.columns, {.b = first.b.column_stride, .out = first.out.column_stride}};
    absorb_repeats(columns, batch, &Offsets::a);
    first.columns = columns.size;
    first.b.column_stride = columns.stride.b;
    first.out.column_stride = columns.stride.out;
  }
}

}  // namespace treadle::matmul
