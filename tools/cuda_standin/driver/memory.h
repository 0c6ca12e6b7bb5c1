// Device memory is host memory that is counted against a card's total.
#pragma once
#include <sys/mman.h>

#include "cards.h"

enum Kind { PAGEABLE, PINNED, DEVICE };
struct Block {
  uintptr_t base;
  size_t size;
  Kind kind;
  CUcontext context;
  CUmemGenericAllocationHandle handle = 0;
  size_t overflow = 0;  // The part of managed memory that the card had no room for.
};

inline auto& memory_mutex = *new std::mutex;  // Guards the cards' figures too.

Block block_at(uintptr_t address);
void remember(Block block);
Block forget(uintptr_t base);
bool charge(Card* card, long bytes);  // False if the card is too full.
bool has_room_for(const char* variable);  // Whether the current card has that many MiB free.
uintptr_t pages(size_t size, int protection = PROT_READ | PROT_WRITE);
