// Runs a kernel library on behalf of a Python process, so that only this need be emulated.
//
// Usage: remote LIBRARY. It prints the instruction sets that the processor supports and the names
// of the kernels, a line each, and then serves calls. For each, it receives buffers and replies
// with their addresses, then receives the call and replies with any error and the buffers again.
// Every message is its length in 8 bytes, then its content.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

struct Message {
  std::int64_t bytes = 0;
  std::vector<std::int64_t> words;
};

static Message receive() {
  Message message;
  if (std::fread(&message.bytes, 8, 1, stdin) != 1) std::exit(0);
  message.words.resize(message.bytes / 8 + 1);
  const std::int64_t got = std::fread(message.words.data(), 1, message.bytes, stdin);
  if (got != message.bytes) std::exit(1);
  return message;
}

static void send(const void* data, std::int64_t bytes) {
  std::fwrite(&bytes, 8, 1, stdout);
  std::fwrite(data, 1, bytes, stdout);
  std::fflush(stdout);
}

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  const auto supports = reinterpret_cast<bool (*)(const char*)>(dlsym(library, "boostr_supports"));
  const auto name =
      reinterpret_cast<const char* (*)(std::int64_t)>(dlsym(library, "boostr_kernel_name"));
  const auto run = reinterpret_cast<const char* (*)(const void*, std::int64_t, std::int64_t)>(
      dlsym(library, "boostr_run"));
  const auto allow =
      reinterpret_cast<bool (*)(bool)>(dlsym(library, "boostr_allow_matrix_instructions"));
  if (supports("i8mm") && !allow(true)) return std::fputs("i8mm was not built\n", stderr), 1;
  for (const char* isa : {"portable", "avx2", "avx512", "avx512vnni", "avx512bf16", "amx", "neon",
                          "neondot", "i8mm"}) {
    if (supports(isa)) std::printf("%s ", isa);
  }
  std::puts("");
  for (int i = 0; name(i); ++i) std::printf("%s ", name(i));
  std::puts("");
  std::fflush(stdout);

  for (;;) {
    std::vector<Message> buffers(receive().words[0]);
    std::vector<const void*> addresses;
    for (Message& buffer : buffers) addresses.push_back((buffer = receive()).words.data());
    send(addresses.data(), 8 * addresses.size());
    const Message call = receive();
    const char* error = run(call.words.data(), call.bytes / 8, 3);
    send(error ? error : "", error ? std::strlen(error) : 0);
    for (const Message& buffer : buffers) send(buffer.words.data(), buffer.bytes);
  }
}
