#include "quantized/weight.h"

#include <array>
#include <string>

#include "core/overlap.h"
#include "core/versioned.h"

namespace treadle::quantized {
namespace {

struct BlockSize {
  const char* name = nullptr;
  int weights = 0;
  int bytes = 0;
};

BlockSize block_size_of(int32_t type, const char* name) {
  BlockSize size;
  gguf::for_each_block([&]<class Block>(Block) {
    if (type == static_cast<int32_t>(Block::type))
      size = {Block::name, Block::weights, Block::bytes};
  });
  if (size.name != nullptr) return size;
  std::string known;
  gguf::for_each_block(
      [&]<class Block>(Block) { known.append(known.empty() ? "" : ", ").append(Block::name); });
  fail(TREADLE_UNSUPPORTED, name, " has GGUF type ", type, ", but must have one of ", known);
}

// From axis `first` on.
void require_dense(const Tensor& tensor, int first) {
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= first && tensor.elements() > 0; --axis) {
    require(tensor.shape[axis] == 1 || tensor.stride[axis] == stride, tensor.name, " has stride ",
            tensor.stride[axis], " on axis ", axis, ", but must be dense there, with stride ",
            stride);
    stride *= tensor.shape[axis];
  }
}

// The caller's size, which `held` is once padded to a multiple of `step`.
int64_t features_of(int64_t given, int64_t held, int64_t step, const char* kind,
                    const Tensor& data) {
  if (given == 0) return held;
  require(given > 0 && given <= held && given > held - step, data.name, " of shape ", data.sizes(),
          " holds ", held, " ", kind, " features, which is not ", given,
          step > 1 ? " padded to a multiple of 128" : "");
  return given;
}

CheckedWeight read_gguf(const treadle_quantized_weight& given, const WeightNames& names,
                        const TensorReader& reader) {
  const BlockSize block = block_size_of(given.type, names.whole);
  require(given.suh == nullptr && given.svh == nullptr && given.multiplier == 0, names.whole,
          " is a GGUF weight, but has suh, svh or a multiplier, which belong to EXL3");
  const Tensor blocks = reader.required(given.data, names.blocks);
  require_dtype(blocks, DType::uint8);
  require(blocks.rank == 2, blocks.name, " has shape ", blocks.sizes(),
          ", but must be [N, bytes of a row]");
  const int64_t bytes = blocks.shape[1];
  require(bytes > 0 && bytes % block.bytes == 0, blocks.name, " has rows of ", bytes,
          " bytes, but must have one or more whole ", block.name, " blocks of ", block.bytes);
  require_dense(blocks, 1);

  const int64_t depth = bytes / block.bytes * block.weights;
  return {
      .weight = {.format = Format::gguf,
                 .columns = features_of(given.out_features, blocks.shape[0], 1, "output", blocks),
                 .depth = features_of(given.in_features, depth, 1, "input", blocks),
                 .data = reinterpret_cast<const uint8_t*>(blocks.data),
                 .row_bytes = blocks.stride[0],
                 .type = static_cast<gguf::Type>(given.type)},
      .data = blocks};
}

exl3::Codebook codebook_of(const treadle_quantized_weight& given, const char* name) {
  require(given.type >= TREADLE_CODEBOOK_3INST && given.type <= TREADLE_CODEBOOK_MUL1, name,
          " has codebook ", given.type, ", but must have a TREADLE_CODEBOOK constant");
  require(given.type != TREADLE_CODEBOOK_3INST || given.multiplier == 0, name, " has multiplier ",
          given.multiplier, ", but the codebook 3inst takes none");
  return exl3::Codebook::of(static_cast<exl3::CodebookKind>(given.type), given.multiplier);
}

int half_bits_of(const Tensor& trellis) {
  constexpr int step = exl3::tile_bytes(1) / sizeof(int16_t);
  const int64_t size = trellis.shape[2];
  require(size % step == 0 && exl3::is_rate(size / step), trellis.name, " has shape ",
          trellis.sizes(), ", which gives ", static_cast<double>(size) / (2 * step),
          " bits per weight, but must give 1 to 8, 1.5, 2.5 or 3.5");
  return static_cast<int>(size / step);
}

Tensor read_multipliers(const treadle_tensor* given, const char* name, int64_t size,
                        const TensorReader& reader) {
  const Tensor multipliers = reader.required(given, name);
  require_dtype(multipliers, DType::float16);
  require_shape(multipliers, std::array{size});
  require_dense(multipliers, 0);
  return multipliers;
}

CheckedWeight read_exl3(const treadle_quantized_weight& given, const WeightNames& names,
                        const TensorReader& reader) {
  const exl3::Codebook codebook = codebook_of(given, names.whole);
  const Tensor trellis = reader.required(given.data, names.trellis);
  require_dtype(trellis, DType::int16);
  require(trellis.rank == 3, trellis.name, " has shape ", trellis.sizes(),
          ", but must be [K / 16, N / 16, 16 * bits]");
  const int half_bits = half_bits_of(trellis);
  const int64_t depth = trellis.shape[0] * exl3::tile_side;
  const int64_t columns = trellis.shape[1] * exl3::tile_side;
  require(depth > 0 && depth % exl3::rotation == 0 && columns % exl3::rotation == 0, trellis.name,
          " has shape ", trellis.sizes(), ", which gives ", depth, " input and ", columns,
          " output features, but both must be multiples of 128, and the first not 0");
  require_dense(trellis, 1);
  const Tensor suh = read_multipliers(given.suh, names.suh, depth, reader);
  const Tensor svh = read_multipliers(given.svh, names.svh, columns, reader);

  return {
      .weight = {.format = Format::exl3,
                 .columns =
                     features_of(given.out_features, columns, exl3::rotation, "output", trellis),
                 .depth = features_of(given.in_features, depth, exl3::rotation, "input", trellis),
                 .data = reinterpret_cast<const uint8_t*>(trellis.data),
                 .row_bytes = trellis.stride[0] * size_of(trellis.dtype),
                 .half_bits = half_bits,
                 .codebook = codebook,
                 .suh = reinterpret_cast<const uint16_t*>(suh.data),
                 .svh = reinterpret_cast<const uint16_t*>(svh.data)},
      .data = trellis,
      .suh = suh,
      .svh = svh};
}

}  // namespace

void CheckedWeight::require_apart_from(const Tensor& out) const {
  require_no_overlap(out, {&data, &suh, &svh});
}

CheckedWeight read_weight(const treadle_quantized_weight* given, const WeightNames& names,
                          const TensorReader& reader) {
  require(given != nullptr, names.whole, " is required, and must be a quantized one");
  const treadle_quantized_weight weight = read_struct(given, names.whole);
  require(weight.reserved == 0, names.whole, ".reserved is ", weight.reserved,
          ", but must be zero");
  if (weight.format == TREADLE_WEIGHT_GGUF) return read_gguf(weight, names, reader);
  require(weight.format == TREADLE_WEIGHT_EXL3, names.whole, " has format ", weight.format,
          ", but must have TREADLE_WEIGHT_GGUF or TREADLE_WEIGHT_EXL3");
  return read_exl3(weight, names, reader);
}

}  // namespace treadle::quantized
