# Finds nvcc, and turns a list of GPU architectures into its flags.

# Machine code for the T4, for Ampere and Ada, and for Hopper. Newer GPUs compile the PTX.
set(default_architectures 75-real 80-real 90a-real 80-virtual)
set(oldest_architecture 75)

# The first that is set: our own option, then CMake's, each as a variable or in the environment.
function(choose_architectures result)
  foreach(choice "${DCASEFAST_CUDA_ARCHITECTURES}" "$ENV{DCASEFAST_CUDA_ARCHITECTURES}"
                 "${CMAKE_CUDA_ARCHITECTURES}" "$ENV{CUDAARCHS}" "${default_architectures}")
    if(choice)
      set(${result} "${choice}" PARENT_SCOPE)
      break()
    endif()
  endforeach()
  # CMake's test of the compiler would fail on an architecture that we go on to leave out.
  unset(ENV{CUDAARCHS})
endfunction()

# Sets CMAKE_CUDA_COMPILER, and says whether it can build the kernels.
function(find_nvcc result)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # an earlier failure
    execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/nvcc.py
                    OUTPUT_VARIABLE wheels OUTPUT_STRIP_TRAILING_WHITESPACE)
    if(wheels)
      set(ENV{CUDACXX} "${wheels}/bin/nvcc")
      set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${wheels}/lib\"")  # nvcc looks in lib64
    endif()
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc works with this C++ compiler; building the CPU kernels only.")
    return()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE version)
  string(REGEX MATCH "release ([0-9]+)" version "${version}")
  if(CMAKE_MATCH_1 LESS 12)
    message(WARNING "The CUDA kernels need nvcc 12 or newer; building the CPU kernels only.")
    return()
  endif()
  set(${result} TRUE PARENT_SCOPE)
endfunction()

# Takes CMake's spellings (86, 86-real, 86-virtual, native, all, all-major), and 8.6.
function(architecture_flags architectures result)
  if(architectures STREQUAL "native")
    if(NOT CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
      message(FATAL_ERROR "The CUDA architecture is 'native', but no GPU was found. Name one, such as 86.")
    endif()
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  elseif(architectures STREQUAL "all")
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_ALL})
  elseif(architectures STREQUAL "all-major")
    set(architectures ${oldest_architecture}-real ${CMAKE_CUDA_ARCHITECTURES_ALL_MAJOR})
  endif()
  string(REGEX REPLACE "[, ]+" ";" architectures "${architectures}")
  set(flags)
  foreach(architecture ${architectures})
    string(REPLACE "." "" plain ${architecture})
    if(NOT plain MATCHES "^([0-9]+)([af]?)(-real|-virtual)?$")
      message(FATAL_ERROR "'${architecture}' is no CUDA architecture. "
                          "Give a list such as 86 or 75-real;80-virtual, or native, all or all-major.")
    endif()
    set(number ${CMAKE_MATCH_1})
    set(name ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    set(kind "${CMAKE_MATCH_3}")
    if(number LESS oldest_architecture)
      message(WARNING "Leaving out sm_${number}: the CUDA kernels need sm_${oldest_architecture} or newer.")
      continue()
    endif()
    if(NOT kind STREQUAL "-virtual")
      # Only sm_90a has the tensor-core convolution, and every sm_90 GPU runs it.
      string(REGEX REPLACE "^90$" "90a" real ${name})
      list(APPEND flags -gencode=arch=compute_${real},code=sm_${real})
    endif()
    if(NOT kind STREQUAL "-real")
      list(APPEND flags -gencode=arch=compute_${name},code=compute_${name})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES flags)
  set(${result} ${flags} PARENT_SCOPE)
endfunction()
