// Divides a batch's keys among the blocks of a decoding kernel, from lengths that only they can
// read.
//
// A job is a tile of one KV head's rows, where row r is query r / group of head r % group in its
// group. A step is a job's tile of keys. All jobs' steps form one line, and each team of blocks
// takes an equal stretch of it. Where a job is cut, its parts are kept in the workspace and then
// merged.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/problem.h"

namespace treadle::attention::decode {

inline constexpr int tile_rows = 64;

// A sequence with more queries than this is a prefill, which has work enough without splits.
inline constexpr int few_queries = 16;

// Some rows of one KV head's group.
struct GroupRows {
  int batch = 0;
  int kv_head = 0;
  int first_query_row = 0;  // where the sequence begins in q and out
  int first = 0;
  int count = 0;
};

struct Place {
  int query;  // in its sequence
  int head;
};

// Rows whose keys were cut. Part p of row r is the workspace's row `first + p * rows.count + r`.
struct Seam {
  GroupRows rows;
  int parts = 0;  // below 2 if there is nothing to merge
  int64_t first = 0;
  int sharer = 0;  // which of the `sharers` that merge it between them
  int sharers = 1;
};

// The steps of one job that one block takes.
struct Segment {
  GroupRows rows;
  int first_key_row = 0;  // where the sequence begins in k and v, if they have no pages
  int key_begin = 0;      // perhaps not before `key_end`
  int key_end = 0;
  Band band;
  int diagonal = 0;
  int64_t part = -1;  // its first row in the workspace, or -1 if it is the whole job
};

// The blocks of a launch.
struct Crew {
  int teams = 1;

  // A team's blocks take the same keys of neighbouring KV heads, and so read memory that lies
  // together at about the same time. It divides their number.
  int team_size = 1;

  int key_rows = 0;     // of a step
  int setup_steps = 0;  // as long as these take a block to begin and end a segment

  TREADLE_HOST_DEVICE constexpr int blocks() const { return teams * team_size; }
};

class Division {
 public:
  // The shape of one sequence's work.
  struct Extent {
    int first_key = 0;
    int steps = 1;        // of each job
    int row_tiles = 0;    // for each KV head
    int piece_steps = 1;  // between fixed cuts
    int pieces = 1;
  };

  // Leaves out the sequences with more than `most_queries`.
  constexpr Division(const Problem& problem, Crew crew, int most_queries)
      : problem_(problem),
        crew_(crew),
        team_heads_(problem.kv_heads / crew.team_size),
        most_queries_(most_queries),
        group_size_(problem.group_size()),
        most_pieces_(pieces_of(ceil_div(problem.keys.rows, crew.key_rows))),
        parts_per_head_(
            std::min(most_parts, most_pieces_ * std::min(problem.queries.rows, few_queries))),
        parts_follow_queries_(problem.packed && int64_t{problem.queries.rows} * most_pieces_ <
                                                    int64_t{problem.batch} * parts_per_head_) {}

  TREADLE_HOST_DEVICE constexpr const Problem& problem() const { return problem_; }
  TREADLE_HOST_DEVICE constexpr const Crew& crew() const { return crew_; }
  TREADLE_HOST_DEVICE constexpr int group_size() const { return group_size_; }

  TREADLE_HOST_DEVICE constexpr Place place(const GroupRows& rows, int index) const {
    const unsigned row = rows.first + index;
    const unsigned size = group_size_;
    return {static_cast<int>(row / size), static_cast<int>(rows.kv_head * size + row % size)};
  }

  // Whether jobs are cut at places that follow from their own lengths, and not where blocks meet. A
  // piece then goes whole to the block in whose stretch it begins.
  TREADLE_HOST_DEVICE static constexpr bool has_fixed_cuts(const Problem& problem) {
    return problem.splits != 0 || problem.batch_invariant;
  }
  TREADLE_HOST_DEVICE constexpr bool has_fixed_cuts() const { return has_fixed_cuts(problem_); }

  // The most rows that a job has.
  TREADLE_HOST_DEVICE constexpr int most_rows() const {
    const int queries = std::min(problem_.queries.rows, most_queries_);
    return static_cast<int>(std::min(int64_t{queries} * group_size_, int64_t{tile_rows}));
  }

  // The rows of parts that the workspace must hold.
  constexpr int64_t part_rows() const {
    if (!has_fixed_cuts()) return int64_t{2} * crew_.blocks() * most_rows();
    return most_pieces_ == 1 ? 0
                             : parts_before(problem_.batch, problem_.queries.rows) * problem_.heads;
  }

  TREADLE_HOST_DEVICE constexpr Extent extent(const Sequence& sequence) const {
    const int queries = sequence.queries.count;
    if (queries == 0 || queries > most_queries_) return {};
    const int first_key = sequence.band.key_begin(0);
    const unsigned keys = sequence.band.key_end(queries - 1) - first_key;
    const auto steps = static_cast<int>(ceil_div(std::max(keys, 1U), crew_.key_rows));
    const int row_tiles = ceil_div(queries * group_size_, tile_rows);
    if (!has_fixed_cuts() || queries > few_queries) return {first_key, steps, row_tiles, steps, 1};
    const int piece_steps = ceil_div(steps, std::min(pieces_of(steps), most_parts / queries));
    return {first_key, steps, row_tiles, piece_steps, ceil_div(steps, piece_steps)};
  }

  // On the line, each piece is followed by empty steps that stand for its setup.
  TREADLE_HOST_DEVICE constexpr int piece_length(const Extent& extent) const {
    return extent.piece_steps + crew_.setup_steps;
  }

  TREADLE_HOST_DEVICE constexpr int64_t steps_of(const Extent& extent) const {
    return int64_t{piece_length(extent)} * extent.pieces * extent.row_tiles * team_heads_;
  }

  TREADLE_HOST_DEVICE constexpr int64_t steps_of(int batch) const {
    return steps_of(extent(problem_.sequence(batch)));
  }

  // With fixed cuts, a seam has all of a KV head's rows.
  TREADLE_HOST_DEVICE constexpr Seam fixed_seam(const Sequence& sequence, int batch,
                                                int kv_head) const {
    const int rows = sequence.queries.count * group_size_;
    const int parts = extent(sequence).pieces;
    return {{batch, kv_head, sequence.queries.first, 0, rows},
            parts,
            parts_before(batch, sequence.queries.first) * problem_.heads +
                int64_t{kv_head} * rows * parts};
  }

  TREADLE_HOST_DEVICE constexpr Segment segment(const Sequence& sequence, const Extent& extent,
                                                int batch, int member, int64_t job, int first_step,
                                                int end_step) const {
    // Early and late tiles alternate, since under a causal mask they are short and long.
    const auto turn = static_cast<int>(job % extent.row_tiles);
    const int first = (turn % 2 == 0 ? turn / 2 : extent.row_tiles - 1 - turn / 2) * tile_rows;
    const int count = std::min(sequence.queries.count * group_size_ - first, int{tile_rows});
    const unsigned unseen = sequence.band.key_begin(first / group_size_) - extent.first_key;
    const int begin_step = std::max(first_step, static_cast<int>(unseen / crew_.key_rows));
    return {.rows = {batch, static_cast<int>(job / extent.row_tiles) * crew_.team_size + member,
                     sequence.queries.first, first, count},
            .first_key_row = sequence.keys.first,
            .key_begin = extent.first_key + begin_step * crew_.key_rows,
            .key_end = std::min(extent.first_key + end_step * crew_.key_rows,
                                sequence.band.key_end((first + count - 1) / group_size_)),
            .band = sequence.band,
            .diagonal = sequence.diagonal};
  }

 private:
  static constexpr int most_parts = 128;  // of one head's queries together

  // With fixed cuts, each sequence has room for the most parts that any may need, or each packed
  // query has, whichever is less. This is one head's room before a sequence and its first query.
  TREADLE_HOST_DEVICE constexpr int64_t parts_before(int64_t batch, int64_t query_row) const {
    return parts_follow_queries_ ? query_row * most_pieces_ : batch * parts_per_head_;
  }

  // About the square root: enough pieces to spread one sequence over a GPU, and yet long
  // enough for a large batch not to notice.
  TREADLE_HOST_DEVICE constexpr int pieces_of(int steps) const {
    int pieces = problem_.splits;
    if (pieces == 0) {
      for (pieces = 2; pieces < 32 && pieces * pieces < steps;) pieces *= 2;
    }
    return std::max(std::min(pieces, steps), 1);
  }

  Problem problem_;
  Crew crew_;
  int team_heads_;  // the KV heads that fall to one block of a team
  int most_queries_;
  int group_size_;
  int most_pieces_;
  int parts_per_head_;  // of one sequence
  bool parts_follow_queries_;
};

// One block's walk along its team's stretch of the line.
struct Stretch {
  int team = 0;
  int member = 0;
  int64_t length = 0;  // of every team's, but for the last
  int64_t at = 0;
  int64_t end = 0;
  int batch = 0;            // a sequence that does not begin after `at`
  int64_t batch_begin = 0;  // where it does

  // Leaves `batch` at the first sequence.
  TREADLE_HOST_DEVICE static constexpr Stretch of(const Crew& crew, int block, int64_t steps) {
    steps = std::max<int64_t>(steps - crew.setup_steps, 0);  // none waits for the last
    const int team = block / crew.team_size;
    const int64_t length = ceil_div(steps, crew.teams);
    return {team,
            block % crew.team_size,
            length,
            team * length,
            std::min((team + 1) * length, steps),
            0,
            0};
  }

  // False once there is none. Sets `seam` if the segment continues an earlier team's job, so that a
  // seam is shared among all but the first of the teams that made its parts.
  TREADLE_HOST_DEVICE constexpr bool next(const Division& division, Segment& segment, Seam& seam) {
    while (at < end) {
      const Sequence sequence = division.problem().sequence(batch);
      const Division::Extent extent = division.extent(sequence);
      if (at - batch_begin >= division.steps_of(extent)) {
        batch_begin += division.steps_of(extent);
        ++batch;
        continue;
      }

      const int piece_length = division.piece_length(extent);
      const int64_t pieces_before = (at - batch_begin) / piece_length;
      const int64_t begin = batch_begin + pieces_before * piece_length;
      const auto step = static_cast<int>(at - begin);
      at = begin + piece_length;
      if (step >= (division.has_fixed_cuts() ? 1 : extent.steps)) continue;  // an earlier team's

      if (division.has_fixed_cuts()) {
        const auto piece = static_cast<int>(pieces_before % extent.pieces);
        segment = division.segment(sequence, extent, batch, member, pieces_before / extent.pieces,
                                   piece * extent.piece_steps, (piece + 1) * extent.piece_steps);
        if (extent.pieces == 1) return true;
        const Seam whole = division.fixed_seam(sequence, batch, segment.rows.kv_head);
        segment.part = whole.first + int64_t{piece} * whole.rows.count + segment.rows.first;
        return true;
      }

      const auto end_step = static_cast<int>(std::min<int64_t>(end - begin, extent.steps));
      segment = division.segment(sequence, extent, batch, member, pieces_before, step, end_step);
      if (end_step - step == extent.steps) return true;

      // A job has at most twice as many parts as later teams, so twice its first team is a free
      // place.
      const auto opener = static_cast<int>(begin / length);
      const int64_t first =
          int64_t{2} * (member * division.crew().teams + opener) * division.most_rows();
      segment.part = first + int64_t{team - opener} * segment.rows.count;
      if (opener != team) {
        const int later = static_cast<int>((begin + extent.steps - 1) / length) - opener;
        seam = {segment.rows, later + 1, first, team - opener - 1, later};
      }
      return true;
    }
    return false;
  }
};

}  // namespace treadle::attention::decode
