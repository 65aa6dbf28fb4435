#include <algorithm>
#include <cmath>

#include "core/topology.h"
#include "cpu/gemm/token_tiles.h"
#include "cpu/sequence/attention.h"

namespace moemesh::cpu {
namespace {

/// What some tokens see of each block, which the mask tells once for all heads.
class Survey {
 public:
  /// A token sees the whole block, and its mask adds nothing.
  static constexpr uint8_t kPlain = 255;

  Survey(Plan& plan, const Attention& attention, Range tokens)
      : attention_(attention),
        tokens_(tokens),
        blocks_(ceil_div(attention.columns, int64_t{kBlockCells})),
        reaches_(plan.take<uint8_t>(blocks_ * tokens.size())),
        is_seen_(plan.take<uint8_t>(blocks_ * kBlockCells)) {
    plan.chunks(blocks_, tokens.size() * kBlockCells,
                [this](Range blocks, Scratch&) { survey(blocks); });
  }

  /// kPlain, or how many of the block's cells there are up to the last that the token sees.
  [[nodiscard]] int reach(int64_t block, int64_t token) const {
    return reaches_[block * tokens_.size() + token - tokens_.begin];
  }
  /// By any of the tokens.
  [[nodiscard]] bool is_seen(int64_t column) const { return is_seen_[column] != 0; }

  [[nodiscard]] Range columns_of(int64_t block) const {
    return {block * kBlockCells, std::min((block + 1) * kBlockCells, attention_.columns)};
  }

 private:
  void survey(Range blocks) const {
    std::fill_n(&is_seen_[blocks.begin * kBlockCells], blocks.size() * kBlockCells, 0);
    std::array<float, kBlockCells> mask{};
    for (int64_t token = tokens_.begin; token < tokens_.end; ++token) {
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const Range columns = columns_of(block);
        attention_.read_mask(token, 0, columns, mask.data());
        std::fill(mask.begin() + columns.size(), mask.end(), kHidden);
        uint8_t* is_seen = &is_seen_[columns.begin];
        int zeros = 0;
        int hidden = 0;
        for (const float value : mask) {
          zeros += value == 0 ? 1 : 0;
          hidden += value == kHidden ? 1 : 0;
        }
        int reach = zeros == kBlockCells ? kPlain : 0;
        if (reach == kPlain) std::fill_n(is_seen, kBlockCells, 1);
        for (int place = 0; reach != kPlain && hidden < kBlockCells && place < kBlockCells;
             ++place) {
          if (mask[place] == kHidden) continue;
          is_seen[place] = 1;
          reach = place + 1;
        }
        reaches_[block * tokens_.size() + token - tokens_.begin] = static_cast<uint8_t>(reach);
      }
    }
  }

  const Attention& attention_;
  Range tokens_;
  int64_t blocks_;
  Address<uint8_t> reaches_;
  Address<uint8_t> is_seen_;
};

/// One head of one block of cells. Each form is made when a tile first needs it.
class Block {
 public:
  Block(const Attention& attention, Scratch::Frame& frame, bool may_round)
      : attention_(attention), kernels_(sequence_kernels()), may_round_(may_round) {
    const int key_size = attention.k.size();
    // A stride that is a power of two would put a column into a few sets of the cache.
    const int stride = attention.v.size() + kMostLanes;
    const auto floats = [&](int each) { return frame.take<float>(int64_t{kBlockCells} * each); };
    const auto pairs = [&](int each) {
      return frame.take<uint32_t>(int64_t{kBlockCells} * each / 2);
    };
    forms_ = {key_size,        attention.v.size(), stride,    floats(key_size),
              floats(stride),  floats(1),          floats(1), floats(1),
              pairs(key_size), pairs(stride),      floats(1), frame.take<float>(stride)};
  }

  /// Cells that no token sees become zeros, so whatever they hold changes no scale.
  void read(const Survey& survey, int64_t block, int64_t head) {
    std::array<const std::byte*, kBlockCells> keys{};
    std::array<const std::byte*, kBlockCells> values{};
    const int64_t first = block * kBlockCells;
    for (int place = 0; place < kBlockCells; ++place) {
      if (!survey.is_seen(first + place)) continue;
      last_cell_ = attention_.cell_of(first + place);
      keys[place] = attention_.k.cell(last_cell_);
      values[place] = attention_.v.cell(last_cell_);
      cells_ = static_cast<int>(round_up(place + 1, kMostLanes));
    }
    attention_.k.decode(attention_.k.list(keys.data(), cells_, head), forms_.keys, forms_.key_size);
    attention_.v.decode(attention_.v.list(values.data(), cells_, head), forms_.values,
                        forms_.value_stride);
    kernels_.measure(forms_, cells_);
    has_key_pairs_ = false;
    key_energy_ = largest(forms_.key_energy);
    rounds_values_ = may_round_ && are_values_alike();
    if (rounds_values_) kernels_.round_values(forms_, cells_);
  }

  /// Rounding moves a score by about 1.3e-5 of the product of the two lengths.
  bool rounds_keys_for(float query_energy) {
    constexpr float kMostProduct = 100 * kScoreUnit;
    if (!may_round_ || !(query_energy * key_energy_ <= kMostProduct * kMostProduct)) return false;
    if (!std::exchange(has_key_pairs_, true)) kernels_.round_keys(forms_, cells_);
    return true;
  }

  [[nodiscard]] bool rounds_values() const { return rounds_values_; }
  [[nodiscard]] const CellBlock& forms() const { return forms_; }
  [[nodiscard]] int64_t last_cell() const { return last_cell_; }

 private:
  /// Infinity if one is NaN.
  [[nodiscard]] float largest(const float* energies) const {
    float most = 0;
    for (int cell = 0; cell < cells_; ++cell)
      most = std::isnan(energies[cell]) ? INFINITY : std::max(most, energies[cell]);
    return most;
  }

  /// The cells share each column's scale, so one that is far longer would cost the others their
  /// bits.
  [[nodiscard]] bool are_values_alike() const {
    constexpr float kMostRatio = 256;
    constexpr float kLeastEnergy = 1e-30F;
    const float most = largest(forms_.value_energy);
    const auto is_lost = [&](float energy) { return energy != 0 && energy * kMostRatio < most; };
    return most > kLeastEnergy && most < 1 / kLeastEnergy &&
           std::none_of(forms_.value_energy, forms_.value_energy + cells_, is_lost);
  }

  const Attention& attention_;
  const SequenceKernels& kernels_;
  bool may_round_;
  CellBlock forms_{};
  int cells_ = 0;
  int64_t last_cell_ = 0;
  float key_energy_ = 0;
  bool has_key_pairs_ = false;
  bool rounds_values_ = false;
};

/// A task has a span of one group's tiles, which stays in the L2 cache while the blocks pass by. A
/// tile's result does not depend on its span.
class Tiling {
 public:
  Tiling(Plan& plan, const Attention& attention, Range tokens)
      : attention_(attention),
        tokens_(tokens),
        rows_(tokens.size() * attention.group_size()),
        kernels_(kernels_for_rows(rows_)),
        tiles_(ceil_div(rows_, int64_t{kernels_.rows})),
        may_round_(!plan.arithmetic().exact_activations &&
                   sequence_kernels().round_keys != nullptr),
        survey_(plan, attention, tokens),
        parts_(plan, attention, tokens, kWantedTasks / (attention.groups * tiles_)) {
    const int64_t fitting =
        std::max<int64_t>(topology().l2_bytes, 512 << 10) / 2 / (tile_floats() * 4);
    const int64_t sharing =
        attention.groups * parts_.size() * tiles_ / (int64_t{4} * plan.threads());
    const int64_t spans =
        ceil_div(tiles_, std::max<int64_t>(std::min(std::max<int64_t>(fitting, 6), sharing), 2));
    plan.stage({spans * attention.groups * parts_.size()}, [=, this](int64_t task, Worker& worker) {
      // The last tokens see the most, so they go first.
      const int64_t span = spans - 1 - task / (attention_.groups * parts_.size());
      run(task % attention_.groups, task / attention_.groups % parts_.size(),
          {span * tiles_ / spans, (span + 1) * tiles_ / spans}, worker);
    });
    parts_.plan_join(plan);
  }

 private:
  static constexpr int64_t kWantedTasks = 64;

  struct Tile {
    RowTile arrays;
    Range rows;
    float energy;
    int reach;
  };

  static const RowTileKernels& kernels_for_rows(int64_t rows) {
    const SequenceKernels& set = sequence_kernels();
    const bool wastes_much =
        4 * round_up(rows, set.wide.rows) >= 5 * round_up(rows, set.narrow.rows);
    return wastes_much ? set.narrow : set.wide;
  }

  [[nodiscard]] int64_t tile_floats() const {
    return int64_t{kernels_.rows} * (attention_.k.size() * 3 / 2 + attention_.v.size() + 3);
  }
  [[nodiscard]] int64_t token_of(int64_t row) const {
    return tokens_.begin + row / attention_.group_size();
  }
  [[nodiscard]] int64_t head_of(int64_t group, int64_t row) const {
    return group * attention_.group_size() + row % attention_.group_size();
  }

  Tile start_tile(int64_t group, int64_t number, float* memory, float* row_values) const {
    const int64_t width = kernels_.rows;
    const int size = attention_.k.size();
    const auto take = [&](int64_t count) { return std::exchange(memory, memory + count * width); };
    const RowTile arrays{take(size), reinterpret_cast<uint32_t*>(take(size / 2)),
                         take(1),    take(1),
                         take(1),    take(attention_.v.size())};
    const Range rows{number * width, std::min((number + 1) * width, rows_)};
    for (int64_t lane = 0; lane < width; ++lane) {
      const int64_t row = rows.begin + lane;
      if (row < rows.end) attention_.read_query(token_of(row), head_of(group, row), row_values);
      if (row == rows.end) std::fill_n(row_values, size, 0.0F);
      for (int index = 0; index < size; ++index) arrays.q[index * width + lane] = row_values[index];
    }
    std::fill_n(arrays.top, width, kNoScore);
    std::fill_n(arrays.sum, (1 + attention_.v.size()) * width, 0.0F);
    return {arrays, rows, may_round_ ? kernels_.round_queries(arrays, size) : 0, 0};
  }

  /// As Survey::reach, for all of a tile's tokens.
  [[nodiscard]] int reach_of(const Tile& tile, int64_t block) const {
    int most = 0;
    bool is_plain = true;
    for (int64_t token = token_of(tile.rows.begin), last = token_of(tile.rows.end - 1);
         token <= last; ++token) {
      const int reach = survey_.reach(block, token);
      most = std::max(most, std::min(reach, kBlockCells));
      is_plain &= reach == Survey::kPlain;
    }
    return is_plain ? Survey::kPlain : most;
  }

  void turn_mask(const Tile& tile, int64_t group, int64_t block, int cells, float* turned) const {
    const Range columns = survey_.columns_of(block);
    const int64_t width = kernels_.rows;
    std::array<float, kBlockCells> mask{};
    for (int64_t lane = 0; lane < width; ++lane) {
      const int64_t row = std::min(tile.rows.begin + lane, tile.rows.end - 1);
      if (lane == 0 || row % attention_.group_size() == 0)
        attention_.read_mask(token_of(row), 0, columns, mask.data());
      const float slope = attention_.slope(head_of(group, row));
      for (int cell = 0; cell < cells; ++cell) {
        turned[cell * width + lane] = mask[cell] == kHidden ? kHidden : mask[cell] * slope;
      }
    }
  }

  void run(int64_t group, int64_t part, Range span, Worker& worker) const {
    const int64_t width = kernels_.rows;
    Scratch::Frame frame(worker.scratch());
    auto* memory = frame.take<float>(span.size() * tile_floats());
    auto* row_values = frame.take<float>(std::max(attention_.k.size(), attention_.v.size()));
    auto* mask = frame.take<float>(kBlockCells * width);
    TileWork work{};
    work.softcap = attention_.softcap;
    work.scores = frame.take<float>(kBlockCells * width);
    work.weight_pairs = frame.take<uint32_t>(kBlockCells / 2 * width);
    const auto tiles = frame.span<Tile>(span.size());
    for (int64_t place = 0; place < span.size(); ++place) {
      tiles[place] =
          start_tile(group, span.begin + place, memory + place * tile_floats(), row_values);
    }

    Block block(attention_, frame, may_round_);
    const int64_t head = attention_.key_head(group);
    for (int64_t number = parts_[part].begin / kBlockCells; number * kBlockCells < parts_[part].end;
         ++number) {
      int64_t busy = 0;
      for (Tile& tile : tiles) busy += (tile.reach = reach_of(tile, number)) > 0 ? 1 : 0;
      if (busy == 0) continue;
      worker.poll();
      block.read(survey_, number, head);
      PrefetchCursor next_keys = attention_.k.cursor_at(block.last_cell() + 1, {head, head + 1});
      PrefetchCursor next_values = attention_.v.cursor_at(block.last_cell() + 1, {head, head + 1});
      work.next_keys = {&next_keys, next_keys.run_bytes * kBlockCells / busy};
      work.next_values = {&next_values, next_values.run_bytes * kBlockCells / busy};
      work.rounds_values = block.rounds_values();
      const MatrixUnitLease lease(kernels_.unit);
      for (const Tile& tile : tiles) {
        if (tile.reach == 0) continue;
        work.cells = static_cast<int>(round_up(std::min(tile.reach, kBlockCells), 8));
        work.mask = tile.reach == Survey::kPlain ? nullptr : mask;
        if (work.mask != nullptr) turn_mask(tile, group, number, work.cells, mask);
        work.rounds_keys = block.rounds_keys_for(tile.energy);
        kernels_.add_block(tile.arrays, block.forms(), work);
      }
    }

    for (const Tile& tile : tiles) {
      for (int64_t lane = 0; lane < tile.rows.size(); ++lane) {
        for (int index = 0; index < attention_.v.size(); ++index)
          row_values[index] = tile.arrays.out[index * width + lane];
        const int64_t row = tile.rows.begin + lane;
        parts_.deliver(part, token_of(row), head_of(group, row), row_values, tile.arrays.top[lane],
                       tile.arrays.sum[lane]);
      }
    }
  }

  const Attention& attention_;
  Range tokens_;
  int64_t rows_;  // of a group
  const RowTileKernels& kernels_;
  int64_t tiles_;
  bool may_round_;
  Survey survey_;
  Parts parts_;
};

}  // namespace

void plan_by_tile(Plan& plan, const Attention& attention, Range tokens) {
  plan.keep<Tiling>(plan, attention, tokens);
}

}  // namespace moemesh::cpu
