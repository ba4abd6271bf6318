"""The premultiplied-alpha flag of a JPEG XL codestream (ISO/IEC 18181-1), which imagecodecs does not expose."""

_MAX_HEADER_SIZE = 2048


class _BitReader:
    def __init__(self, data: bytes | memoryview) -> None:
        self._bits = int.from_bytes(data, "little")

    def read_bits(self, count: int) -> int:
        self._bits, value = divmod(self._bits, 2**count)
        return value

    def read_selected(self, *bit_counts: int) -> tuple[int, int]:
        """Reads a 2-bit selector and then as many bits as it selects. Returns both values."""
        selector = self.read_bits(2)
        return selector, self.read_bits(bit_counts[selector])

    def skip_size(self, small_bit_counts: tuple[int, ...] | None, bit_counts: tuple[int, ...]) -> None:
        is_small = self.read_bits(1)
        for axis in "height", "width":
            if axis == "width" and self.read_bits(3):  # an aspect ratio replaces the width
                return
            if is_small and small_bit_counts is None:
                self.read_bits(5)
            else:
                self.read_selected(*(small_bit_counts if is_small and small_bit_counts else bit_counts))

    def skip_bit_depth(self) -> None:
        is_float = self.read_bits(1)
        self.read_selected(0, 0, 0, 6)
        self.read_bits(4 * is_float)


def has_premultiplied_alpha(codestream: bytes | memoryview) -> bool:
    """Returns `alpha_associated` of a still image whose only extra channel is alpha."""
    reader = _BitReader(codestream[2:_MAX_HEADER_SIZE])
    reader.skip_size(None, (9, 13, 18, 30))
    reader.read_bits(1)  # all_default, which excludes extra channels
    if reader.read_bits(1):  # extra_fields
        reader.read_bits(3)  # orientation
        if reader.read_bits(1):  # have_intrinsic_size
            reader.skip_size(None, (9, 13, 18, 30))
        if reader.read_bits(1):  # have_preview
            reader.skip_size((0, 0, 5, 9), (6, 8, 10, 12))
        reader.read_bits(1)  # have_animation
    reader.skip_bit_depth()
    reader.read_bits(1)  # modular_16bit_buffers
    reader.read_selected(0, 0, 4, 12)  # num_extra_channels
    if reader.read_bits(1):  # the channel has all defaults
        return False
    reader.read_selected(0, 0, 4, 6)  # type
    reader.skip_bit_depth()
    reader.read_selected(0, 0, 0, 3)  # dim_shift
    selector, name_size = reader.read_selected(0, 4, 5, 10)
    reader.read_bits(8 * (name_size + (0, 0, 16, 48)[selector]))
    return bool(reader.read_bits(1))
