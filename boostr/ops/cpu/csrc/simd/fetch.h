// Prefetching into the second-level cache, for data that is needed only after a while.
#pragma once

#include "simd/rows.h"

namespace boostr {

// The address need not be valid.
BOOSTR_INLINE void fetch_line(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  asm volatile("");  // or GCC drops the calls of a function that does nothing else
}

inline void fetch_row(Row row, Index count) {
  const auto start = reinterpret_cast<std::uintptr_t>(row.data);
  const Index bytes = row.stride == 1 ? count * size_of(row.dtype) : 0;
  for (auto line = start & ~std::uintptr_t{63}; line < start + bytes; line += 64) fetch_line(line);
}

}  // namespace boostr
