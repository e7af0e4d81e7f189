cmake_minimum_required(VERSION 3.20)
project(jplg LANGUAGES CXX)

option(JPLG_SANITIZE "Build with the address and undefined-behaviour sanitisers" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "jplg's kernel needs the vector extensions of GCC or Clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-psabi -fno-math-errno -fno-strict-aliasing -ffp-contract=fast)
if(JPLG_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -DJPLG_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(kernel MODULE native/entry.cc)
set_target_properties(kernel PROPERTIES PREFIX "" OUTPUT_NAME "_jplg_kernel" SUFFIX ".so")
target_include_directories(kernel SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(kernel PRIVATE Threads::Threads)

function(add_build instructions real sources)
  set(build ${instructions}_${real})
  add_library(${build} OBJECT ${sources})
  target_compile_definitions(${build} PRIVATE JPLG_BUILD=${build} JPLG_REAL=${real})
  target_compile_options(${build} PRIVATE ${ARGN})
  target_sources(kernel PRIVATE $<TARGET_OBJECTS:${build}>)
endfunction()

# The linker keeps its first copy of a standard template, so older instruction sets must come first.
set(both native/run.cc native/operations.cc)
add_build(baseline double "${both}")
add_build(baseline float "${both}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(NOT JPLG_SANITIZE)  # Few processors lack AVX2, and everyone waits for these two builds.
    target_compile_options(baseline_double PRIVATE -O1)
    target_compile_options(baseline_float PRIVATE -O1)
  endif()
  target_compile_definitions(kernel PRIVATE JPLG_HAS_AVX2)
  add_build(avx2 double "${both}" -mavx2 -mfma)
  add_build(avx2 float "${both}" -mavx2 -mfma)
  add_build(avx512 double "${both}" -mfma -mavx512bw -mavx512dq -mavx512vl)
endif()

install(TARGETS kernel LIBRARY DESTINATION .)
