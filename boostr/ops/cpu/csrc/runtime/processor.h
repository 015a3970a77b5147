// Instructions that only some of the processors which run a library have.
#pragma once

#include <atomic>

namespace boostr {

// Whether integer products may use matrix instructions: AMX or i8mm. isa.py sets it before any
// call, once it has asked the processor. The emulated build runs on any processor.
#if defined(BOOSTR_EMULATED)
inline std::atomic<bool> matrix_instructions_allowed{true};
#else
inline std::atomic<bool> matrix_instructions_allowed{false};
#endif

}  // namespace boostr
