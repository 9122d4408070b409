# Builds libshim.so on the llama.cpp, or with -DIK=ON the ik_llama.cpp, that PEER_SOURCE names.
# The two define the same symbols. Each library hides those, so that one program can load both.
cmake_minimum_required(VERSION 3.14)
project(shim C CXX)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(BUILD_SHARED_LIBS OFF CACHE BOOL "")
set(LLAMA_CURL OFF CACHE BOOL "")
set(GGML_IQK_FLASH_ATTENTION ${GGML_NATIVE} CACHE BOOL "" FORCE)
set(GGML_IQK_FA_ALL_QUANTS OFF CACHE BOOL "" FORCE)
foreach(part COMMON TESTS TOOLS EXAMPLES SERVER APP)
  set(LLAMA_BUILD_${part} OFF CACHE BOOL "")
endforeach()
add_subdirectory(${PEER_SOURCE} peer EXCLUDE_FROM_ALL)

add_library(shim SHARED products.cpp)
target_compile_features(shim PRIVATE cxx_std_17)
target_link_options(shim PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
if(IK)
  target_compile_definitions(shim PRIVATE IK)
endif()
# Only the native builds run whole models, which takes several times as long to build.
if(GGML_NATIVE)
  target_sources(shim PRIVATE generation.cpp)
  target_link_libraries(shim PRIVATE llama)
else()
  target_compile_definitions(shim PRIVATE PRODUCTS_ONLY)
  target_link_libraries(shim PRIVATE ggml)
endif()
