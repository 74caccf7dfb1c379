"""Every size at which the CPU target chooses between two ways. No value depends on any of them.

They were measured on two cores with AVX-512. Sizes count elements.
"""

from dataclasses import dataclass

import jax

_IS_OLD_XLA = jax.__version_info__ < (0, 11)


@dataclass(slots=True)
class Tuning:
    """The thresholds, each with what it trades."""

    # Below this, a barrier or a pass of its own costs more than it could save.
    large_array: int = 4096
    # Even a barrier that saves much work slows a loop over fewer elements down.
    smallest_stored: int = 32
    # A loop whose arithmetic reads no more than this in an iteration is faster with no barrier.
    small_loop: int = 1 << 15
    # A result with several readers is stored, once computing it costs this many passes over it.
    most_recomputed: float = 3
    most_recomputed_operand: float = 2  # If one of them needs it stored in any case.
    # What an elementwise primitive costs, in such passes.
    primitive_cost: float = 1 / 16
    # The float32 elements of a vector.
    lanes: int = 16
    # A gather or a scatter of at least 1 in this many elements may as well pass over all of them.
    sparsest_flat_block: int = 8
    # Whether XLA widens bfloat16 even to move it.
    xla_emulates_bfloat16: bool = _IS_OLD_XLA
    # Whether it has these faults of `slow_paths.py`.
    xla_tiles_badly: bool = _IS_OLD_XLA
    xla_has_scalar_log1p: bool = _IS_OLD_XLA
    # From this size on, a step that XLA compiles badly is worth more steps that avoid that.
    slow_array: int = 1 << 15

    # Matmuls.
    # Up to this many rows, XLA's transpose of the matrix costs ten times the product.
    few_rows: int = 16
    # Up to this many rows, repacking a matrix is a large part of a product in XLA's library.
    several_rows: int = 64
    # Up to this many, so is widening or copying it.
    many_rows: int = 512
    # With a shorter sum or a smaller matrix, the native product has too little to work on.
    shortest_depth: int = 16
    smallest_matrix: int = 1 << 12
    # Transposing an operand for XLA's library pays if the other is this many times as large.
    lopsided: int = 3
    # The fewest multiply-adds for which a product of narrow types is worth a kernel of its own.
    narrow_product: int = 1 << 15

    # Native kernels.
    # From this size on, a remote buffer or a mapped variable is given to a program by address.
    addressed_bytes: int = 1 << 17
    # A product is faster with its matrix laid out beforehand, but that takes memory.
    prepared_bytes: int = 1 << 29
    # With fewer rows, it is bound by reading the matrix, and a wider copy would slow it down.
    fewest_prepared_rows: int = 48
    # With smaller entries, the table that each run makes would cost more than it saves.
    addressed_entry_bytes: int = 1 << 12
    # A smaller task would cost more to hand to another thread: in bytes read, and in multiply-adds.
    task_bytes: int = 1 << 16
    task_products: int = 1 << 20
    # Copying a line costs as much as this many more bytes in it.
    line_bytes: int = 256
    # Up to this many rows, streaming a matrix's columns beats transposing them into panels.
    streamed_rows: int = 16
    # A stream of a matrix's rows adds this many to one row's partial sum, or twice as many to those
    # of several. Their width stays in the cache.
    streamed_depth: int = 128
    streamed_width: int = 4096
    # With fewer rows in a task, decoding the matrix for each pays only to fill idle threads.
    fewest_task_rows: int = 192

    # Reductions.
    # Up to this length, adding the halves of a first axis beats XLA's loop.
    short_axis: int = 64
    # LLVM writes out a shorter loop in full, and then gathers its terms. A longer sum loses
    # accuracy.
    shortest_loop: int = 128
    longest_loop: int = 4096
    # LLVM writes out a reduction of this many terms, and so vectorises it, even if they are dear.
    unrolled_terms: int = 16
    # From this length on, a running sum goes block by block, which vectorises.
    long_running_sum: int = 257

    # Convolutions, with `C` input and `O` output channels in a group.
    # The fewest multiply-adds that pay for compiling a native kernel.
    native_convolution: int = 1 << 20
    native_depthwise: int = 1 << 16
    # The fewest results that share its vectors: `O`, or the groups of a depthwise convolution.
    fewest_outputs: int = 8
    # It looks up where each tap meets each place. A long kernel would make that table huge.
    most_offsets: int = 1 << 20
    # A kernel's gradient is summed in parts, for more tasks. Adding those up must cost little.
    fewest_part_pixels: int = 1024
    most_partial_sums: int = 1 << 21
    # With fewer channels at a time, going from tap to tap would take too much of that kernel.
    shortest_tap: int = 8
    # The largest `C * O` for which shifted products beat a matmul for each group.
    narrow_to_slide: int = 16
    narrow_to_correlate: int = 2
    # XLA's own convolution beats a matmul over patches from this `C`, or this patch length, on.
    wide_input: int = 4
    long_patch: int = 128
    # How many shifts and groups are written out in full. More would be slow to compile.
    most_shifts: int = 128
    most_unrolled_groups: int = 4
    # Patches are made for as many samples as stay in the cache, and not at all for a huge sample.
    cached_patches: int = 1 << 20
    most_patches: int = 1 << 23
    # Each position in a pooling window is written out, so a larger one would be slow to compile.
    largest_window: int = 16

    # Attention.
    # With fewer queries or keys, or fewer scores, storing the scores is as fast as any kernel.
    fewest_tokens: int = 32
    fewest_scores: int = 1 << 16
    # With fewer keys, bounding the scores behind a causal mask costs more than skipping them gains.
    fewest_skipped_keys: int = 256
    # Up to this many queries for each key, reading the keys where they lie beats widening them.
    streamed_queries: int = 12
    # They take the keys in parts, up to this many tasks. One that finds no key still costs time.
    attention_tasks: int = 64
    # With fewer queries in a task, widening the keys for each would take too much of the time.
    fewest_task_queries: int = 48


TUNING = Tuning()
