# What the build does differently on Windows.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang OR MSVC)
  message(FATAL_ERROR "On Windows, strata is built with clang++: see docs/windows.md")
endif()

set(shared_library RUNTIME) # as install() calls it
set(no_undefined "")        # a DLL can have none
add_compile_definitions(_CRT_SECURE_NO_WARNINGS)
# For __try.
set_source_files_properties(base/windows/os.cpp PROPERTIES COMPILE_OPTIONS -fms-extensions SKIP_PRECOMPILE_HEADERS ON)

# Each library holds its own C++ runtime, so that it needs only the DLLs that come with Windows.
if(MINGW)
  set(system_link_flags -static)
else()
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
endif()

# Where clang is called directly. AMD's device libraries do not link to code whose wchar_t is short.
separate_arguments(system_clang_flags NATIVE_COMMAND "${CMAKE_CXX_FLAGS}")
list(APPEND system_clang_flags -Xarch_device -fno-short-wchar -Wno-unused-command-line-argument)
if(CMAKE_CROSSCOMPILING)
  list(APPEND system_clang_flags --target=${CMAKE_CXX_COMPILER_TARGET} --sysroot=${CMAKE_SYSROOT})
endif()
