// Kernels that move rows to or from places that a tensor names. They check each index as they go,
// since a replay has no Python before it.
#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class Embedding {
 public:
  explicit Embedding(Arguments& a)
      : out_(a.tensors[0]),
        table_(a.tensors[1]),
        ids_(a.tensors[2]),
        staged_(a.local.take(padded(out_.width()))) {
    require(ids_.rows() * ids_.width() == out_.rows(), "not one row for each id");
  }

  Index cycles() const { return out_.rows() * out_.width() / 4; }

  void run(Team& team) {
    const Range mine = team.share(out_.rows());
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index id = ids_.row(i / ids_.width()).integer(i % ids_.width());
      if (id < 0 || id >= table_.size[0]) {
        team.fail("embedding: an id lies outside the table");
      } else {
        move_row(table_.at(id), out_.row(i), out_.width(), staged_);
      }
    }
  }

 private:
  const Tensor &out_, &table_, &ids_;
  float* staged_;
};

class WriteCache {
 public:
  explicit WriteCache(Arguments& a)
      : cache_(a.tensors[0]),
        new_(a.tensors[1]),
        slots_(a.tensors[2]),
        staged_(a.local.take(padded(new_.width()))) {
    const auto are_codes = [](const Tensor& t) { return t.dtype == kByte && t.stride[3] == 1; };
    require(
        (cache_.dtype != kByte && new_.dtype != kByte) || (are_codes(cache_) && are_codes(new_)),
        "bytes are only copied, between dense rows");
  }

  Index cycles() const { return new_.rows() * new_.width() / 2; }

  void run(Team& team) {
    const Index length = new_.size[2];
    const Range mine = team.share(new_.size[0] * length);
    for (Index token = mine.begin; token < mine.end; ++token) {
      const Index b = token / length, s = token % length, slot = slots_.at(b).integer(s);
      if (slot < -1 || slot >= cache_.size[2]) {
        team.fail("write_cache: a slot lies outside the cache");
        continue;
      }
      for (Index g = 0; g < new_.size[1] && slot >= 0; ++g) {
        move_row(new_.at(b, g, s), cache_.at(b, g, slot), new_.width(), staged_);
      }
    }
  }

 private:
  const Tensor &cache_, &new_, &slots_;
  float* staged_;
};

const bool kEmbedding = define_kernel<Embedding>(
    "embedding",
    {{"out", "*D", kFloats | kWritten}, {"table", "VD", kFloats}, {"ids", "BS", kIntegers}});

const bool kWriteCache =
    define_kernel<WriteCache>("write_cache", {{"cache", "BGTD", kFloats | kBytes | kWritten},
                                              {"new", "BGSD", kFloats | kBytes},
                                              {"slots", "BS", kIntegers}});

}  // namespace
}  // namespace boostr
