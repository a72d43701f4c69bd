cmake_minimum_required(VERSION 3.18)
project(batchrules LANGUAGES CXX)

# find_package(Torch) aborts on a CUDA wheel without a CUDA toolkit, so torch is linked by path.
# CUDA kernels are reached through the dispatcher.
set(TORCH_ROOT "" CACHE PATH "The folder of the installed torch package")
set(TORCH_CXX11_ABI 1 CACHE STRING "The C++ ABI that torch was built with")
option(BATCHRULES_WERROR "Treat warnings as errors" OFF)
option(BATCHRULES_SANITIZE "Build the kernels with AddressSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(NDEBUG _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
add_compile_options(-Wall -Wextra $<$<BOOL:${BATCHRULES_WERROR}>:-Werror>)

set(SOURCE ${PROJECT_SOURCE_DIR}/batchrules)
file(GLOB CORE_SOURCES CONFIGURE_DEPENDS ${SOURCE}/core/*.cpp)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS ${SOURCE}/kernels/*.cpp)
file(GLOB RUNNER_SOURCES CONFIGURE_DEPENDS ${SOURCE}/runner/*.cpp)
file(GLOB SIMD_SOURCES CONFIGURE_DEPENDS ${SOURCE}/kernels/simd/*.cpp)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH REQUIRED)
find_library(C10_LIBRARY c10 PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH REQUIRED)

# Each compilation spends about two seconds on PyTorch's headers, more than most files of rules take.
# So the files that define nothing for others, known by having no header, are compiled several at a
# time. Each gets a namespace of its own, which keeps their private names apart.
function(add_rules folder bundles)
  file(GLOB sources CONFIGURE_DEPENDS ${SOURCE}/${folder}/*.cpp)
  file(GLOB headers CONFIGURE_DEPENDS ${SOURCE}/${folder}/*.h)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    if(${SOURCE}/${folder}/${name}.h IN_LIST headers)
      target_sources(batchrules PRIVATE ${source})
      continue()
    endif()
    # By a hash of the name, so that a new file leaves the other bundles as they are.
    string(MD5 hash ${name})
    string(SUBSTRING ${hash} 0 4 hash)
    math(EXPR bundle "0x${hash} % ${bundles}")
    list(APPEND used ${bundle})
    # Its headers are included first, outside that namespace.
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(STRINGS ${source} includes REGEX "^#include ")
    list(JOIN includes "\n" includes)
    string(APPEND text_${bundle} "${includes}\nnamespace batchrules::${folder}_${name} {\n"
           "#include \"batchrules/${folder}/${name}.cpp\"\n}\n")
  endforeach()
  list(REMOVE_DUPLICATES used)
  foreach(bundle ${used})
    set(path ${PROJECT_BINARY_DIR}/${folder}_${bundle}.cpp)
    file(CONFIGURE OUTPUT ${path} CONTENT "${text_${bundle}}")
    target_sources(batchrules PRIVATE ${path})
  endforeach()
endfunction()

# The rules only steer tensors, so they are optimised for a short build.
add_library(batchrules MODULE ${CORE_SOURCES} ${KERNEL_SOURCES} ${RUNNER_SOURCES})
add_rules(layers 3)
add_rules(forward 3)
add_rules(backward 1)
add_rules(rewrites 1)
set_source_files_properties(${CORE_SOURCES} PROPERTIES UNITY_GROUP core)
# It includes all of autograd's nodes, which take long to read, and it seldom changes.
set_source_files_properties(${SOURCE}/core/given_indices.cpp PROPERTIES UNITY_GROUP "")
set_source_files_properties(${KERNEL_SOURCES} PROPERTIES UNITY_GROUP kernels)
set_target_properties(batchrules PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(batchrules PRIVATE -O1)
target_include_directories(batchrules SYSTEM PRIVATE ${TORCH_ROOT}/include)
target_compile_options(batchrules PRIVATE -idirafter${SOURCE}/core/stand_ins)
target_precompile_headers(batchrules PRIVATE <ATen/ATen.h> <ATen/core/dispatch/Dispatcher.h>)
target_link_libraries(batchrules PRIVATE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY} OpenMP::OpenMP_CXX)

# The inner loops are compiled once for each instruction set, and one is chosen at run time.
# The baseline is linked first, so that an inline function they share never needs AVX.
function(add_instruction_set name)
  if(NOT SIMD_SOURCES)
    return()
  endif()
  add_library(simd_${name} OBJECT ${SIMD_SOURCES})
  target_compile_definitions(simd_${name} PRIVATE BATCHRULES_ISA=${name})
  target_compile_options(simd_${name} PRIVATE -O2 -ffp-contract=fast -fno-math-errno ${ARGN})
  if(BATCHRULES_SANITIZE)
    target_compile_options(simd_${name} PRIVATE -fsanitize=address -g)
  endif()
  target_sources(batchrules PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
endif()
if(BATCHRULES_SANITIZE)
  target_link_options(batchrules PRIVATE -fsanitize=address)
endif()
