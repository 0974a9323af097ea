# Cross-compiles for aarch64 with Debian's g++-aarch64-linux-gnu, and runs tests under qemu-user:
#
#     cmake -S . -B build/arm --toolchain cmake/aarch64-linux-gnu.cmake
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
# Graviton2's core: the oldest of the processors that matter, and quicker to emulate than qemu's default.
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu)
