# A toolchain file for building on Linux, with clang 22 and the MinGW of conda-forge in STRATA_MINGW.
# That MinGW links to Windows' own C runtime (UCRT), as Python does.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES STRATA_MINGW)

set(CMAKE_CXX_COMPILER clang++-22)
set(CMAKE_CXX_COMPILER_TARGET x86_64-w64-windows-gnu)
set(CMAKE_SYSROOT ${STRATA_MINGW}/x86_64-w64-mingw32/sysroot/usr)
set(CMAKE_RC_COMPILER llvm-rc-22)

file(GLOB gcc ${STRATA_MINGW}/lib/gcc/x86_64-w64-mingw32/*)
# Its libstdc++ was built with emulated TLS.
string(JOIN " " CMAKE_CXX_FLAGS_INIT -femulated-tls -stdlib++-isystem ${gcc}/include/c++ -stdlib++-isystem
            ${gcc}/include/c++/x86_64-w64-mingw32 -Wno-unused-command-line-argument)
set(linking "-fuse-ld=lld -pthread -L${gcc} -B${gcc} -L${CMAKE_SYSROOT}/lib -B${CMAKE_SYSROOT}/lib")
set(CMAKE_EXE_LINKER_FLAGS_INIT ${linking})
set(CMAKE_SHARED_LINKER_FLAGS_INIT ${linking})
