# cmake -S . -B build && cmake --build build && build/example PACKAGE
cmake_minimum_required(VERSION 3.13)
project(example C)

find_package(nnfw REQUIRED CONFIG HINTS "${CMAKE_CURRENT_LIST_DIR}/.." CMAKE_FIND_ROOT_PATH_BOTH)
add_executable(example example.c)
# Or nnfw::static.
target_link_libraries(example PRIVATE nnfw::nnfw)
