cmake_minimum_required(VERSION 3.22)
project(omni_examples LANGUAGES C)

find_package(omni 0.1 REQUIRED)

foreach(name ask call)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE omni::omni)
endforeach()
