# Builds the CPU kernels: one self-contained library for each instruction set, so that no inline
# function compiled for a newer processor can be linked into the code for an older one.
cmake_minimum_required(VERSION 3.18)
project(boostr LANGUAGES NONE)

set(BOOSTR_ISAS "" CACHE STRING "Libraries to build; by default all for the target processor")
option(BOOSTR_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "boostr's CPU kernels need GCC or Clang on Linux or macOS; "
                  "installing with the PyTorch references only")
  return()
endif()

include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

set(flags_avx2 -mavx2 -mfma -mf16c -mtune=skylake)
set(flags_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512)
set(flags_avx512vnni ${flags_avx512} -mavx512vnni)
set(flags_avx512bf16 ${flags_avx512vnni} -mavx512bf16)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(flags_neon -fno-schedule-insns)  # it hoists loads until a tile's sums spill to memory
endif()
set(flags_neondot ${flags_neon} -march=armv8.2-a+dotprod)
# AVX-512's width, tiles, bf16 and byte products, and AMX in plain C++, to test them anywhere.
set(flags_emulated -Wno-psabi -O1)

# Matrix instructions join the best library if the assembler knows them, behind a run-time check.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  check_cxx_source_compiles([[int main() { asm("tdpbssd %tmm2, %tmm1, %tmm0"); }]] has_amx)
  if(has_amx)
    list(APPEND flags_avx512bf16 -DBOOSTR_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(CMAKE_REQUIRED_FLAGS -march=armv8.2-a+dotprod)
  check_cxx_source_compiles([[int main() {
    asm(".arch_extension i8mm");
    asm("smmla v0.4s, v1.16b, v2.16b");
  }]] has_i8mm)
  unset(CMAKE_REQUIRED_FLAGS)
  if(has_i8mm)
    list(APPEND flags_neondot -DBOOSTR_I8MM)
  endif()
endif()

if(NOT BOOSTR_ISAS)
  set(BOOSTR_ISAS portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND BOOSTR_ISAS avx2 avx512 avx512vnni)
    check_cxx_compiler_flag(-mavx512bf16 has_bf16)
    if(has_bf16)
      list(APPEND BOOSTR_ISAS avx512bf16)
    endif()
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(APPEND BOOSTR_ISAS neon neondot)
  endif()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS boostr/ops/cpu/csrc/*.cpp)
foreach(isa IN LISTS BOOSTR_ISAS)
  set(library boostr_${isa})
  string(TOUPPER ${isa} macro)
  add_library(${library} MODULE ${sources})
  set_target_properties(${library} PROPERTIES
    CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 SUFFIX .so)
  target_include_directories(${library} PRIVATE boostr/ops/cpu/csrc)
  target_compile_definitions(${library} PRIVATE BOOSTR_${macro})
  # Products fuse with sums only where the source says so, which keeps rounding as written.
  target_compile_options(${library} PRIVATE
    -O2 -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${flags_${isa}})
  target_link_libraries(${library} PRIVATE Threads::Threads)
  if(BOOSTR_SANITIZE)
    set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${library} PRIVATE ${sanitize} -O1)
    target_link_options(${library} PRIVATE ${sanitize})
  endif()
  install(TARGETS ${library} LIBRARY DESTINATION boostr/ops/cpu)
endforeach()
