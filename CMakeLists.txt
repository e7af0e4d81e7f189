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
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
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

# The linker keeps its first copy of a standard template, so the baseline must come before AVX2.
set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2)
  target_compile_definitions(kernel PRIVATE JPLG_HAS_AVX2)
endif()
foreach(instructions IN LISTS instruction_sets)
  foreach(real double float)
    set(build ${instructions}_${real})
    add_library(${build} OBJECT native/run.cc native/operations.cc)
    target_compile_definitions(${build} PRIVATE JPLG_BUILD=${build} JPLG_REAL=${real})
    if(instructions STREQUAL "avx2")
      target_compile_options(${build} PRIVATE -mavx2 -mfma)
    endif()
    target_sources(kernel PRIVATE $<TARGET_OBJECTS:${build}>)
  endforeach()
endforeach()

install(TARGETS kernel LIBRARY DESTINATION .)
