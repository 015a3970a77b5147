// Passes over a plan: where threads must wait for each other, and where temporaries lie.
#include <algorithm>
#include <iterator>

#include "runtime/plan.h"

namespace boostr {

// A call waits only if it touches what an unfinished call writes, or writes what one reads. Solo
// calls all run on one thread, so among themselves they need no barrier.
void Plan::place_barriers() {
  struct Access {
    Bytes bytes;
    bool written, solo;
  };
  static char shared_scratch[1];  // stands for its address, which is known only when running
  std::vector<Access> unfinished, own;
  for (Call& call : calls_) {
    own.clear();
    const Tensor* tensor = tensors_.data() + call.first_tensor;
    for (const Parameter& parameter : call.kernel->parameters) {
      if (*tensor) {
        const Bytes bytes{tensor->data, tensor->data + tensor->extent()};
        own.push_back({bytes, (parameter.accepts & kWritten) != 0, call.solo});
      }
      ++tensor;
    }
    if (call.uses_shared) own.push_back({{shared_scratch, shared_scratch + 1}, true, call.solo});
    call.waits = false;
    for (const Access& a : own) {
      for (const Access& b : unfinished) {
        call.waits |= (a.written || b.written) && !(a.solo && b.solo) && a.bytes.overlaps(b.bytes);
      }
    }
    if (call.waits) unfinished.clear();
    unfinished.insert(unfinished.end(), own.begin(), own.end());
  }
}

Index Plan::barriers() const {
  return std::count_if(calls_.begin(), calls_.end(), [](const Call& call) { return call.waits; });
}

// Two buffers share a place only if a barrier parts their uses, so this adds no waiting.
void Plan::pack(std::vector<Bytes> temporaries) {
  struct Life {
    Index first = -1, last = -1;  // in stages, which barriers part
    Index offset = 0, end = 0;
  };
  std::sort(temporaries.begin(), temporaries.end(),
            [](const Bytes& a, const Bytes& b) { return a.begin < b.begin; });
  std::vector<Life> lives(temporaries.size());
  std::vector<Index> owners(tensors_.size(), -1), by_birth;
  Index stage = 0;
  for (const Call& call : calls_) {
    stage += call.waits;
    for (std::size_t i = 0; i < call.kernel->parameters.size(); ++i) {
      const Tensor& tensor = tensors_[call.first_tensor + i];
      const auto after =
          std::upper_bound(temporaries.begin(), temporaries.end(), tensor.data,
                           [](char* data, const Bytes& b) { return data < b.begin; });
      if (after == temporaries.begin() || tensor.data >= std::prev(after)->end) continue;
      require(tensor.data + tensor.extent() <= std::prev(after)->end, "a view outruns its buffer");
      const Index owner = owners[call.first_tensor + i] = after - temporaries.begin() - 1;
      if (lives[owner].first < 0) {
        lives[owner].first = stage;
        by_birth.push_back(owner);
      }
      lives[owner].last = stage;
    }
  }

  Index total = 0;
  std::vector<const Life*> alive;  // in order of offset
  for (const Index owner : by_birth) {
    Life& life = lives[owner];
    const auto dead = [&](const Life* other) { return other->last < life.first; };
    alive.erase(std::remove_if(alive.begin(), alive.end(), dead), alive.end());
    const Index size = round_up(temporaries[owner].end - temporaries[owner].begin, 128);
    auto next = alive.begin();
    for (; next != alive.end() && (*next)->offset < life.offset + size; ++next) {
      life.offset = (*next)->end;
    }
    life.end = life.offset + size;
    alive.insert(next, &life);
    total = std::max(total, life.end);
  }

  char* block = temporaries_.reserve(total);
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (const Index owner = owners[i]; owner >= 0) {
      char*& data = tensors_[i].data;
      data = block + lives[owner].offset + (data - temporaries[owner].begin);
    }
  }
}

}  // namespace boostr
