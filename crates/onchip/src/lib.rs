//! Exact FlashAttention, fitted to the chip in hand and compiled at run time.
