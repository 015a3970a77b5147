// A view of memory that Python owns.
#pragma once

#include <cstdint>

namespace boostr {

using Index = std::int64_t;

// The same numbers as in library.py.
enum DType : std::int32_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt64,
  kInt32,
  kBool,
  kFloat64,
  kByte,
  kDTypes
};

constexpr Index size_of(DType dtype) {
  constexpr Index kSizes[kDTypes] = {4, 2, 2, 8, 4, 1, 8, 1};
  return kSizes[dtype];
}

constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
constexpr Index round_up(Index n, Index d) { return ceil_div(n, d) * d; }

// Elements along a tensor's last dimension.
struct Row {
  char* data;
  DType dtype;
  Index stride;  // in elements

  Row from(Index i) const { return {data + i * stride * size_of(dtype), dtype, stride}; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  Index integer(Index i) const {
    if (dtype == kInt64) return as<std::int64_t>()[i * stride];
    if (dtype == kInt32) return as<std::int32_t>()[i * stride];
    return data[i * stride] != 0;
  }
};

struct Tensor {
  static constexpr int kMaxDims = 5;

  char* data;  // null for an optional argument that was left out
  DType dtype;
  std::int32_t dims;
  Index size[kMaxDims];
  Index stride[kMaxDims];  // in elements

  explicit operator bool() const { return data != nullptr; }
  Index width() const { return size[dims - 1]; }

  Index rows() const {
    Index count = 1;
    for (int d = 0; d < dims - 1; ++d) count *= size[d];
    return count;
  }

  // The row at these indices of the leading dimensions. Those left out are 0.
  template <class... Indices>
  Row at(Indices... indices) const {
    Index offset = 0;
    [[maybe_unused]] int d = 0;
    ((offset += indices * stride[d++]), ...);
    return {data + offset * size_of(dtype), dtype, stride[dims - 1]};
  }

  // Row i, counting through all the leading dimensions.
  Row row(Index i) const {
    Row found = at();
    for (int d = dims - 2; d >= 0 && i > 0; --d) {
      const Index outer = i < size[d] ? 0 : i / size[d];  // a division takes as long as a short row
      found.data += (i - outer * size[d]) * stride[d] * size_of(dtype);
      i = outer;
    }
    return found;
  }

  // Bytes from the first element to past the last.
  Index extent() const {
    Index last = 0;
    for (int d = 0; d < dims; ++d) last += (size[d] - 1) * stride[d];
    return (last + 1) * size_of(dtype);
  }
};

// Of token s in row b, by an optional mask or seq_idx [B, S].
inline bool is_real(const Tensor& mask, Index b, Index s) { return !mask || mask.at(b).integer(s); }

inline bool opens_document(const Tensor& seq_idx, Index b, Index s) {
  return seq_idx && s && seq_idx.at(b).integer(s) != seq_idx.at(b).integer(s - 1);
}

}  // namespace boostr
