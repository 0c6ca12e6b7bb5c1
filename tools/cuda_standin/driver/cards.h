// The machine's cards, and the contexts of those that CUDA shows.
#pragma once
#include <vector>

#include "common.h"

struct Card {
  int index;  // In PCI order.
  size_t total, used;
  size_t others = used;  // What another process holds.
  size_t pool_reserved = 0, pool_used = 0, pool_threshold = 0;  // The stream-ordered allocator.
  CUuuid uuid() const {
    CUuuid id;
    memset(id.bytes, 0xa0 + index, sizeof id.bytes);
    return id;
  }
  std::string uuid_text() const {
    char byte[3];
    snprintf(byte, sizeof byte, "%02x", 0xa0 + index);
    std::string text = "GPU";
    for (int bytes : {4, 2, 2, 2, 6})
      for (text += '-'; bytes--;) text += byte;
    return text;
  }
};
struct CUctx_st {
  int ordinal;
  Card* card;
  bool active = false;
};

std::vector<Card>& cards();
std::vector<CUctx_st>& visible();  // By CUDA ordinal.
inline thread_local CUcontext current;
