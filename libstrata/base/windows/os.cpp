// os.h on Windows.
#include "base/os.h"

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/failure.h"
#include "base/windows/api.h"

namespace strata::os {
namespace {

constexpr uint64_t kLongestRead = 1 << 30;  // a count of bytes has 32 bits
constexpr DWORD kLongestPath = 32768;

struct CloseWhenDone {
  void operator()(HANDLE handle) const { CloseHandle(handle); }
};
using Handle = std::unique_ptr<void, CloseWhenDone>;

std::wstring widened(const std::string& utf8) {
  std::wstring wide(utf8.size(), 0);
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, utf8.data(), int(utf8.size()), wide.data(), int(wide.size())));
  return wide;
}

std::string narrowed(const std::wstring& wide) {
  std::string utf8(3 * wide.size(), 0);
  utf8.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), int(wide.size()), utf8.data(), int(utf8.size()),
                                  nullptr, nullptr));
  return utf8;
}

// Absolute, with backslashes. A long one gets the prefix that lifts the limit of 260 characters.
std::wstring full_path(const std::string& path) {
  std::wstring full(kLongestPath, 0);
  const DWORD length = GetFullPathNameW(widened(path).c_str(), kLongestPath, full.data(), nullptr);
  full.resize(length < kLongestPath ? length : 0);
  if (full.size() < MAX_PATH || full.starts_with(LR"(\\?\)") || full.starts_with(LR"(\\.\)")) return full;
  return full.starts_with(LR"(\\)") ? LR"(\\?\UNC)" + full.substr(1) : LR"(\\?\)" + full;
}

std::string explained(DWORD error) {
  std::wstring words(512, 0);
  constexpr DWORD kFlags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS;
  words.resize(FormatMessageW(kFlags, nullptr, error, 0, words.data(), DWORD(words.size()), nullptr));
  words.erase(words.find_last_not_of(L".\r\n ") + 1);
  return text(narrowed(words), " (error ", error, ")");
}

[[noreturn]] void fail_to_map(const std::string& path, DWORD error) {
  const bool lacks_memory = error == ERROR_NOT_ENOUGH_MEMORY || error == ERROR_COMMITMENT_LIMIT;
  fail(lacks_memory ? STRATA_OUT_OF_MEMORY : STRATA_BAD_MODEL, "cannot map ", path, ": ", explained(error));
}

// Not inlined, since clang catches a fault only in a function that the guarded one calls.
[[gnu::noinline]] void touch(const volatile uint8_t* first, const volatile uint8_t* end, uint64_t page) {
  for (; first < end; first += page) (void)*first;
}

bool touch_safely(const uint8_t* first, const uint8_t* end, uint64_t page) {
  __try {
    touch(first, end, page);
  } __except (GetExceptionCode() == EXCEPTION_IN_PAGE_ERROR) {
    return false;
  }
  return true;
}

}  // namespace

// Others may rename or delete the file, but not write to it. Reads are overlapped, or they would take turns.
MappedFile map_file(const std::string& path) {
  const HANDLE opened =
      CreateFileW(full_path(path).c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr,
                  OPEN_EXISTING, FILE_FLAG_OVERLAPPED, nullptr);
  if (opened == INVALID_HANDLE_VALUE) fail_to_map(path, GetLastError());
  Handle file(opened);
  LARGE_INTEGER size;
  if (!GetFileSizeEx(opened, &size)) fail_to_map(path, GetLastError());
  const Handle section(CreateFileMappingW(opened, nullptr, PAGE_READONLY, 0, 0, nullptr));
  const void* data = section ? MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
  if (!data) fail_to_map(path, GetLastError());
  auto unmap = [file = file.release()](const uint8_t* start) {
    UnmapViewOfFile(start);
    CloseHandle(file);
  };
  return {{static_cast<const uint8_t*>(data), unmap}, uint64_t(size.QuadPart), intptr_t(opened), path};
}

int MappedFile::read(uint64_t offset, uint64_t bytes, void* to) const {
  const HANDLE file = reinterpret_cast<HANDLE>(handle);
  const Handle ended(CreateEventW(nullptr, TRUE, FALSE, nullptr));
  if (!ended) return ENOMEM;
  for (uint64_t done = 0; done < bytes;) {
    OVERLAPPED request{};
    request.Offset = DWORD(offset + done);
    request.OffsetHigh = DWORD((offset + done) >> 32);
    request.hEvent = ended.get();
    const DWORD wanted = DWORD(std::min(bytes - done, kLongestRead));
    const bool started = ReadFile(file, static_cast<uint8_t*>(to) + done, wanted, nullptr, &request) ||
                         GetLastError() == ERROR_IO_PENDING;
    DWORD count = 0;
    if (!started || !GetOverlappedResult(file, &request, &count, TRUE) || count == 0) return EIO;
    done += count;
  }
  return 0;
}

// The mapping and reads share the system's cache.
void MappedFile::expect(uint64_t offset, uint64_t bytes) const { expect_pages(data.get() + offset, bytes); }

uint64_t page_bytes() {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  return system.dwPageSize;
}

void expect_pages(const void* begin, uint64_t bytes) {
  WIN32_MEMORY_RANGE_ENTRY range{const_cast<void*>(begin), bytes};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

bool load_pages(const void* begin, uint64_t bytes) {
  static const uint64_t page = page_bytes();
  const auto [first, end] = whole_pages(begin, static_cast<const uint8_t*>(begin) + bytes);
  return touch_safely(first, end, page);
}

// Unlocking pages that are not locked takes them out of the working set.
void drop_pages(const void* begin, uint64_t bytes) { VirtualUnlock(const_cast<void*>(begin), bytes); }

void* allocate(uint64_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void release(void* memory, uint64_t) { VirtualFree(memory, 0, MEM_RELEASE); }

// There a GPU would have another address for them.
std::shared_ptr<void> allocate_resident(uint64_t) { return nullptr; }

const char* const kLibrarySuffix = ".dll";

bool is_path(const std::string& name) { return name.find_first_of("/\\") != name.npos; }

std::string own_folder() {
  HMODULE self = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                     reinterpret_cast<LPCWSTR>(&own_folder), &self);
  std::wstring path(kLongestPath, 0);
  path.resize(GetModuleFileNameW(self, path.data(), kLongestPath));
  return narrowed(path.substr(0, path.rfind(L'\\') + 1));
}

void* loaded_library(const std::string& name) {
  HMODULE library = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN, widened(name).c_str(), &library);
  return library;
}

// What a library needs may lie beside it. The working folder and PATH are never searched.
void* load_library(const std::string& name, std::string& problem) {
  const bool by_path = is_path(name);
  const std::wstring wide = by_path ? full_path(name) : widened(name);
  const DWORD search = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (by_path ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0);
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // or a damaged one would open a dialog
  const HMODULE library = LoadLibraryExW(wide.c_str(), nullptr, search);
  const DWORD error = GetLastError();
  SetThreadErrorMode(mode, nullptr);
  if (library) return library;
  if (error != ERROR_MOD_NOT_FOUND) {
    problem = name + ": " + explained(error);
  } else if (by_path && GetFileAttributesW(wide.c_str()) != INVALID_FILE_ATTRIBUTES) {
    problem = name + ": a library that it needs was not found";
  }
  return nullptr;
}

void* find_symbol(void* library, const char* symbol) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), symbol));
}

std::vector<std::string> hip_runtime_names() { return {"amdhip64_7.dll", "amdhip64_6.dll"}; }

// The display driver puts it in the system's folder.
std::vector<std::string> hip_runtime_folders() { return {"", own_folder() + R"(..\_rocm_sdk_core\bin\)"}; }

void nap(std::chrono::microseconds time) {
  const Handle timer(
      CreateWaitableTimerExW(nullptr, nullptr, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_ALL_ACCESS));
  LARGE_INTEGER due;
  due.QuadPart = -10 * time.count();  // a negative time is from now, in steps of 100 ns
  if (timer && SetWaitableTimer(timer.get(), &due, 0, nullptr, nullptr, FALSE)) {
    WaitForSingleObject(timer.get(), INFINITE);
  } else {
    std::this_thread::sleep_for(time);
  }
}

void around_fork(void (*)(), void (*)(), void (*)()) {}

void block_signals() {}  // Ctrl-C comes on a thread of its own

}  // namespace strata::os
