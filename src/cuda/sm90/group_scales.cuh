#pragma once

#include "cuda/sm90/row_scales.cuh"

namespace moekit::cuda::sm90 {

// Scales and zero points in tensors of any strides.
//
// A row is cut into spans; see Gemm::scale_span. Done one at a time,
// fetching a scale and dividing by it is a chain of some hundred clocks. So a batch of spans is done at once,
// into a table, and the end of a span costs only a read of that.
template <typename Codec, typename Tile>
class RowScales<Codec, Tile, Scaling::groups> {
  using Row = OwnRow<Tile>;
  static constexpr bool kZeroPoints = Codec::kBits == 4;
  static constexpr int kBatch = 4;
  // Wide tiles lack the registers.
  static constexpr bool kReadsEarly = Tile::kTokens <= 64;
  static constexpr int kUnitDepth = kRecordDepth / 2;

 public:
  __device__ explicit RowScales(const Piece<Tile>& piece)
      : gemm_(piece.gemm), table_(borrow_staging<Table>(piece)) {
    const Row row(piece);
    scales_ = static_cast<const std::uint8_t*>(row.matrices->scales.data) + row.first_scale * scale_bytes();
    zero_points_ = static_cast<const std::uint8_t*>(row.matrices->zero_points.data) + row.first_scale;
    stride_ = static_cast<std::uint32_t>(row.matrices->scales.column_stride);
    const ScaleGrid& grid = gemm_.up.grid;
    group_end_ = grid.columns - grid.column_offset;
    span_shift_ = __ffs(gemm_.scale_span()) - __ffs(kUnitDepth);
    fetch();
  }

  __device__ void start() {
    if constexpr (kZeroPoints) {
#pragma unroll
      for (auto& offsets : table_.offsets) offsets[Row::number()] = Codec::offset_of(Codec::kPlainTerm);
      __syncwarp();
    }
    // Otherwise the first batch can arrive while two slabs are multiplied. Without the vote, ptxas loses
    // sight of the warp's convergence.
    const bool needed = has_zero_points() || changes_within_blocks() || gemm_.depth <= kRecordDepth;
    if (__any_sync(kWholeWarp, needed)) convert();
  }

  __device__ bool enter(const Codec (&/*codecs*/)[Tile::kBlocks], unsigned slab, int unit) {
    place_ = ((2 * slab + unit) >> span_shift_) % kBatch;
    if constexpr (kZeroPoints) offsets_ = of_thread(table_.offsets[place_]);
    if constexpr (kReadsEarly) ratios_ = of_thread(table_.ratios[place_]);
    return unit == 1 ? span_shift_ == 0 : (2 * slab & ((1U << span_shift_) - 1)) == 0;
  }

  __device__ void expand(const Codec& codec, int block, int step, Fragment& fragment) const {
    if constexpr (kZeroPoints) {
      codec.expand_less(step, {offsets_.values[2 * block], offsets_.values[2 * block + 1]}, fragment);
    } else {
      codec.expand(step, {Codec::kPlainTerm, Codec::kPlainTerm}, fragment);
    }
  }

  template <int kCount>
  __device__ void rescale(float (&sums)[Tile::kBlocks][kCount]) const {
    const auto ratios = kReadsEarly ? ratios_ : of_thread(table_.ratios[place_]);
    scale_rows(sums, [&](int block, int upper) { return ratios.values[2 * block + upper]; });
  }

  __device__ void leave(unsigned slab) {
    if (slab == last_ready_slab_) convert();
  }
  __device__ void pass(unsigned /*slab*/) {}
  [[nodiscard]] __device__ bool changes_within_blocks() const { return span_shift_ < 2; }

  template <int kCount>
  __device__ void finish(float (&sums)[Tile::kBlocks][kCount]) const {
    scale_by_own_rows(sums, unit_.value() * Codec::kFactor);
  }

 private:
  template <typename Value>
  using Batch = Value[kBatch][Tile::kConsumerRows];
  struct Table {
    // The words in which the next batch's entries lie. Into registers, ptxas would wait for them at a branch.
    Batch<std::uint32_t> scales;
    Batch<std::uint32_t> zero_points;
    Batch<float> ratios;
    Batch<std::uint32_t> offsets;
  };

  template <typename Value>
  static __device__ auto of_thread(const Value (&rows)[Tile::kConsumerRows]) {
    return reinterpret_cast<const Packed<Value, Row::kOfThread>*>(rows)[Row::number() / Row::kOfThread];
  }

  // Copies the word that holds an entry, up to the entry's end. Returns the entry's first byte in it.
  static __device__ unsigned copy_entry(std::uint32_t& word, const void* entries, std::uint32_t index,
                                        unsigned bytes) {
    const auto* const entry = static_cast<const std::uint8_t*>(row_address(entries, index, bytes));
    const unsigned before = reinterpret_cast<std::uintptr_t>(entry) % sizeof(word);
    copy_part_of_word(word, entry - before, before + bytes);
    return before;
  }

  // Without the branches of size_of.
  [[nodiscard]] __device__ unsigned scale_bytes() const {
    const DType type = gemm_.up.scale_type;
    return 2 << int{type == DType::fp32} >> int{type == DType::e8m0};
  }
  [[nodiscard]] __device__ bool has_zero_points() const {
    return kZeroPoints && gemm_.up.zero_points.data != nullptr;
  }

  // Spans past the row's end repeat its last group.
  __device__ void fetch() {
    const int depth = gemm_.depth;
    const int columns = gemm_.up.grid.columns;
    std::uint32_t indices[kBatch];
    places_ = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      indices[i] = index_;
      places_ += copy_entry(table_.scales[i][Row::number()], scales_, index_, scale_bytes()) << 2 * i;
      fetched_ += kUnitDepth << span_shift_;
      const bool ends_group = fetched_ == group_end_ && fetched_ < depth;
      group_end_ += ends_group ? columns : 0;
      index_ += ends_group ? stride_ : 0;
    }
    if (has_zero_points()) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        places_ += copy_entry(table_.zero_points[i][Row::number()], zero_points_, indices[i], 1)
                   << 2 * (kBatch + i);
    }
    commit_copies();
  }

  // Fills the table from the batch that was fetched, and fetches the next.
  __device__ void convert() {
    const auto entry = [&](const Batch<std::uint32_t>& words, int index, int first_place) {
      return words[index][Row::number()] >> (places_ >> 2 * (first_place + index)) % 4 * 8;
    };
    wait_for_copies<0>();
    __syncwarp();
    float ratios[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      ratios[i] = unit_.enter(float_of_bits(entry(table_.scales, i, 0), gemm_.up.scale_type));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) table_.ratios[i][Row::number()] = ratios[i];
    if constexpr (kZeroPoints) {
      if (has_zero_points()) {
        std::uint32_t zeros[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) zeros[i] = entry(table_.zero_points, i, kBatch);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) table_.offsets[i][Row::number()] = Codec::offset_of(zeros[i]);
      }
    }
    __syncwarp();
    const bool more = fetched_ < gemm_.depth;
    last_ready_slab_ = more ? static_cast<unsigned>(fetched_) / kRecordDepth - 1 : ~0U;
    if (more) fetch();
  }

  const Gemm& gemm_;
  Table& table_;
  const std::uint8_t* scales_;
  const std::uint8_t* zero_points_;
  // Both count entries. The index is that of the next span to be fetched.
  std::uint32_t stride_;
  std::uint32_t index_ = 0;
  // A span has this power of two of units.
  int span_shift_;
  // Both count inputs.
  int fetched_ = 0;
  int group_end_;
  unsigned last_ready_slab_ = 1;
  // Two bits for each fetched entry: its first byte in its word.
  unsigned places_ = 0;
  RunningUnit unit_;
  // Of the current unit.
  unsigned place_ = 0;
  Packed<std::uint32_t, Row::kOfThread> offsets_ = {};
  Packed<float, Row::kOfThread> ratios_ = {};
};

}  // namespace moekit::cuda::sm90
