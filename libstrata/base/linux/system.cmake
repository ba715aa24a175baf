# What the build does differently on Linux.
set(shared_library LIBRARY) # as install() calls it
set(system_link_flags LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
set(no_undefined LINKER:--no-undefined)
set(system_clang_flags -fPIC -fvisibility=hidden) # where clang is called directly
