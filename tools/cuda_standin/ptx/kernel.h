/* What a library made by ptxas.py offers the driver. */
#pragma once
#include <stddef.h>

#define IMAGE_MAGIC "STANDIN1" /* Then the library's size in eight bytes, then the library. */

typedef struct {
  unsigned grid[3], block[3];
} Shape;
typedef struct {
  void* address;
  size_t size;
} Global;
typedef void (*Report)(const char* what);
typedef struct {
  void (*run)(const Shape*, const char* packed_parameters, Report skipped);
  int parameter_count;
  const int* parameter_sizes;
} Kernel;
