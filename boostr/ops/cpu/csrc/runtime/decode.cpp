// Builds a plan from the words that Python sends, refusing any call that its kernel cannot take.
#include <cstring>
#include <string>

#include "runtime/plan.h"

namespace boostr {
namespace {

// Below this, sharing a call costs more in barriers and in moving cache lines than it saves.
constexpr Index kSoloCycles = 4000;
constexpr Index kMaxElements = Index{1} << 44;  // keeps every byte count far from overflow

class Words {
 public:
  Words(const Index* words, Index count) : next_(words), end_(words + count) {}

  bool done() const { return next_ == end_; }

  template <class T = Index>
  T take() {
    require(!done(), "the call is cut short");
    T value;
    std::memcpy(&value, next_++, sizeof value);
    return value;
  }

  Index take_in(Index low, Index high, const char* message) {
    const Index value = take();
    require(low <= value && value <= high, message);
    return value;
  }

 private:
  const Index *next_, *end_;
};

Tensor take_tensor(Words& words) {
  Tensor tensor{};
  tensor.dims = words.take_in(0, Tensor::kMaxDims, "too many dimensions");
  if (tensor.dims == 0) return tensor;
  tensor.dtype = static_cast<DType>(words.take_in(0, kDTypes - 1, "unknown dtype"));
  const Index address = words.take();
  require(address != 0 && address % size_of(tensor.dtype) == 0, "null or misaligned data");
  tensor.data = reinterpret_cast<char*>(address);
  Index room = kMaxElements;
  for (int d = 0; d < tensor.dims; ++d) {
    room /= tensor.size[d] = words.take_in(1, room, "empty or too large");
  }
  for (int d = 0; d < tensor.dims; ++d) {
    tensor.stride[d] = words.take_in(0, kMaxElements / tensor.size[d], "stride out of range");
    if (tensor.size[d] == 1) tensor.stride[d] = 1;
  }
  require(address > 0 || address + tensor.extent() < 0, "data past the last address");
  return tensor;
}

// `sizes` holds, by letter, the sizes that earlier parameters set.
void match(const Tensor& tensor, const Parameter& parameter, Index (&sizes)[128]) {
  if (!tensor) return require(parameter.accepts & kOptional, "missing");
  require(parameter.accepts & 1u << tensor.dtype, "wrong dtype");
  require(!(parameter.accepts & kDense) || tensor.stride[tensor.dims - 1] == 1, "not dense");
  const auto bind = [&](unsigned char letter, Index size) {
    require(sizes[letter] == 0 || sizes[letter] == size, "wrong shape");
    sizes[letter] = size;
  };
  const char* letters = parameter.shape;
  if (*letters == '*') {
    bind('*', tensor.rows());
    return bind(letters[1], tensor.width());
  }
  require(std::strlen(letters) == static_cast<std::size_t>(tensor.dims), "wrong rank");
  for (int d = 0; d < tensor.dims; ++d) bind(letters[d], tensor.size[d]);
}

}  // namespace

Plan::Plan(const Index* data, Index count) {
  for (Words words(data, count); !words.done();) {
    const Kernel& kernel = kernels()[words.take_in(0, kernels().size() - 1, "unknown kernel")];
    const char* part = "arguments";
    try {
      require(words.take() == static_cast<Index>(kernel.parameters.size()), "wrong tensor count");
      require(words.take() == kernel.scalars, "wrong scalar count");
      Index sizes[128] = {};
      for (const Parameter& parameter : kernel.parameters) {
        part = parameter.name;
        tensors_.push_back(take_tensor(words));
        match(tensors_.back(), parameter, sizes);
      }
      part = "arguments";
      for (int i = 0; i < kernel.scalars; ++i) scalars_.push_back(words.take<double>());
      append(kernel);
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(std::string(kernel.name) + ": " + part + ": " + error.what());
    }
  }
  place_barriers();
}

void Plan::append(const Kernel& kernel) {
  Call call{&kernel, static_cast<Index>(tensors_.size() - kernel.parameters.size()),
            static_cast<Index>(scalars_.size() - kernel.scalars)};
  Arguments arguments{tensors_.data() + call.first_tensor, scalars_.data() + call.first_scalar,
                      Scratch(), Scratch()};
  call.solo = kernel.measure(arguments) < kSoloCycles;
  require(std::max(arguments.local.used, arguments.shared.used) <= kMaxElements,
          "too much working memory");
  call.uses_shared = arguments.shared.used > 0;
  local_bytes_ = std::max(local_bytes_, arguments.local.used);
  shared_bytes_ = std::max(shared_bytes_, arguments.shared.used);
  calls_.push_back(call);
}

}  // namespace boostr
