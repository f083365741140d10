// Turns a warp's sums into results, and stores them.
#pragma once

#include "cuda/activation.cuh"
#include "matmul/sm90/block.cuh"

namespace treadle::matmul::sm90 {

// Where a warp's sums belong in out. It may lie beyond an edge.
struct Place : Box {
  int column;
};

// It loops over pieces of a tile, so that the code holds each activation only for one piece.
template <class Element>
class Writer {
 public:
  __device__ Writer(const Arguments& arguments, Outbox& outbox)
      : arguments_(arguments), product_(arguments.product), outbox_(outbox) {}

  template <int width>
  __device__ __forceinline__ void write(const Sums<width>& sums, Place place) {
    constexpr int pieces = width / piece_columns;
    if (place.count <= 0) return;
    const int results = product_.is_gated ? pieces / 2 : pieces;
#pragma unroll 1
    for (int index = 0; index < results && columns_from(place) > 0; ++index) {
      Piece piece;
      Piece other;
      if (product_.is_gated) {
        piece = select<0, pieces / 2>(sums, index);
        other = select<pieces / 2, pieces>(sums, index);
      } else {
        piece = select<0, pieces>(sums, index);
        other = product_.epilogue.has_bias ? read(product_.epilogue.bias, place) : Piece{};
      }
      finish(piece, other, place);
      store(piece, place);
      place.column += piece_columns;
    }
  }

 private:
  using Piece = Sums<piece_columns>;
  static constexpr int piece_values = cuda::rows_per_lane * Piece::per_row;

  // Piece `first + index`, which is before piece `end`. Registers take only constant indices.
  template <int first, int end, int width>
  __device__ __forceinline__ static Piece select(const Sums<width>& sums, int index) {
    if constexpr (first + 1 < end) {
      if (index > 0) return select<first + 1, end>(sums, index - 1);
    }
    Piece piece;
#pragma unroll
    for (int i = 0; i < piece_values; ++i) piece.values[i] = sums.values[first * piece_values + i];
    return piece;
  }

  // `other` is the up projection or the bias. There are no registers for out's old values until it
  // is spent, so they are added separately.
  __device__ __forceinline__ void finish(Piece& piece, const Piece& other, Place place) const {
    Epilogue without_out = product_.epilogue;
    without_out.beta = 0;
    without_out.finish<cuda::ActivationMath>(
        piece.values, [&](int i) { return other.values[i]; },
        [&](int i) { return product_.is_gated ? other.values[i] : 1.0F; },
        [](int) { return 0.0F; });
    if (!product_.epilogue.reads_out()) return;
    const Piece old = read(out_of(place), place);
#pragma unroll
    for (int i = 0; i < piece_values; ++i)
      piece.values[i] += product_.epilogue.beta * old.values[i];
  }

  __device__ __forceinline__ void store(Piece& piece, Place place) {
    if (arguments_.store == Store::tma) {
      cuda::Operand<Element, piece_columns> rounded;
      rounded.round_from(piece);
      store_fragment<Outbox::buffers>(rounded, outbox_.pieces[buffer_.stage()], arguments_.out,
                                      place, place.column);
      buffer_.advance();
    } else if (arguments_.store == Store::float_pairs) {
      const Matrix out = out_of(place);
      cuda::store_rows(piece,
                       reinterpret_cast<float*>(out.data) + out.offset(place.first, place.column),
                       out.row_stride, place.count, columns_from(place));
    } else if (product_.out.dtype == DType::float32) {
      scatter<float>(piece, place);
    } else {
      scatter<Element>(piece, place);
    }
    __syncwarp();
  }

  template <class Stored>
  __device__ __forceinline__ void scatter(Piece& piece, Place place) const {
    for_each_element<Stored>(out_of(place), place,
                             [&](int row, int i, Stored* element, bool inside) {
                               const auto value = static_cast<Stored>(piece(row, i));
                               if (inside) *element = value;
                             });
  }

  __device__ __forceinline__ Piece read(const Matrix& matrix, Place place) const {
    if (matrix.dtype == DType::float16) return gather<cuda::Float16>(matrix, place);
    if (matrix.dtype == DType::bfloat16) return gather<cuda::BFloat16>(matrix, place);
    return gather<float>(matrix, place);
  }

  template <class Stored>
  __device__ __forceinline__ Piece gather(const Matrix& matrix, Place place) const {
    Piece piece;
    for_each_element<Stored>(matrix, place,
                             [&](int row, int i, const Stored* element, bool inside) {
                               Stored value{};
                               if (inside) value = *element;
                               piece(row, i) = static_cast<float>(value);
                             });
    return piece;
  }

  // Calls `visit(row, i, element, inside)` for what this lane holds of a piece of a matrix.
  template <class Stored, class Visit>
  __device__ __forceinline__ void for_each_element(const Matrix& matrix, Place place,
                                                   const Visit& visit) const {
    const int held = cuda::held_before(columns_from(place));
    const int64_t stride = cuda::unhoisted(matrix.column_stride);
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const int end = cuda::fragment_row(row) < place.count ? held : 0;
      Stored* pair = reinterpret_cast<Stored*>(matrix.data) +
                     matrix.offset(place.first + cuda::fragment_row(row),
                                   place.column + 2 * cuda::lane_in_quad());
#pragma unroll
      for (int i = 0; i < Piece::per_row; i += 2, pair += 2 * cuda::quad_size * stride) {
        visit(row, i, pair, i < end);
        visit(row, i + 1, pair + stride, i + 1 < end);
      }
    }
  }

  __device__ __forceinline__ int columns_from(Place place) const {
    return static_cast<int>(product_.columns) - place.column;
  }

  __device__ __forceinline__ Matrix out_of(Place place) const {
    return product_.out.shifted(place.batch * arguments_.outer_stride +
                                place.head * arguments_.inner_stride);
  }

  const Arguments& arguments_;
  const Product& product_;
  Outbox& outbox_;
  Cursor<Outbox::buffers> buffer_;
};

}  // namespace treadle::matmul::sm90
