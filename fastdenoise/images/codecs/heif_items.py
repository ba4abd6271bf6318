"""The items of a HEIF container, with their data, properties and references."""

import struct
from collections import defaultdict

from fastdenoise.images.codecs.base import slice_range
from fastdenoise.images.codecs.boxes import Box, FieldReader, find_body, pack_boxes, parse_boxes

_FULL_BOX_HEADER_SIZE = 4  # version and flags
_IN_FILE, _IN_IDAT = 0, 1


class HeifContainer:
    """`item_data`, `item_properties` and `boxes` may be changed before `pack_file`."""

    def __init__(self, data: memoryview) -> None:
        self.boxes = parse_boxes(data)
        self._meta_boxes = parse_boxes(find_body(self.boxes, b"meta")[_FULL_BOX_HEADER_SIZE:])
        self.primary_item = int.from_bytes(find_body(self._meta_boxes, b"pitm")[_FULL_BOX_HEADER_SIZE:])
        self.item_types = self._parse_item_types()
        self.item_data = self._parse_item_data(data)
        self.item_properties = self._parse_item_properties()
        """Maps an item to its (property, is_essential) pairs, in order."""
        self.references = self._parse_references()
        """Maps (type, source item) to the target items."""

    def get_properties(self, item: int) -> list[Box]:
        return [box for box, _ in self.item_properties[item]]

    def pack_file(self) -> bytes:
        """Returns the file, with the data of all items in one mdat box where the first one was."""
        boxes = [box for box in self.boxes if box.type != b"mdat"]
        index = next((index for index, box in enumerate(self.boxes) if box.type == b"mdat"), len(boxes))
        boxes.insert(index, Box(b"mdat", b"".join(self.item_data.values())))

        def pack_with_offset(selected: list[Box], data_offset: int) -> bytes:
            return pack_boxes(self._pack_meta(data_offset) if box.type == b"meta" else box for box in selected)

        return pack_with_offset(boxes, len(pack_with_offset(boxes[:index], 0)) + 8)

    def _parse_item_types(self) -> dict[int, bytes]:
        body = find_body(self._meta_boxes, b"iinf")
        entries = parse_boxes(body[_FULL_BOX_HEADER_SIZE + (4 if body[0] else 2) :])
        return dict(struct.unpack_from(">4xI2x4s" if entry[0] > 2 else ">4xH2x4s", entry) for _, entry in entries)

    def _parse_item_data(self, data: memoryview) -> dict[int, bytes]:
        reader = FieldReader(find_body(self._meta_boxes, b"iloc"))
        version = reader.read_integer(4) >> 24
        offset_size, length_size = divmod(reader.read_integer(1), 16)
        base_size, index_size = divmod(reader.read_integer(1), 16)
        id_size = 4 if version == 2 else 2
        sources = {_IN_FILE: data, _IN_IDAT: memoryview(find_body(self._meta_boxes, b"idat"))}
        item_data, total_size = {}, 0
        for _ in range(reader.read_integer(id_size)):
            item = reader.read_integer(id_size)
            method = reader.read_integer(2 if version else 0) & 0xF
            if method not in sources or reader.read_integer(2):
                raise ValueError(f"item {item} is stored in another item or file, which is not supported")
            base, extents = reader.read_integer(base_size), []
            for _ in range(reader.read_integer(2)):
                reader.read_integer(index_size if version else 0)
                offset = base + reader.read_integer(offset_size)
                size = reader.read_integer(length_size) or len(sources[method]) - offset
                extents.append(slice_range(sources[method], offset, size))
                total_size += size
            if total_size > 16 * len(data):
                raise ValueError(f"malformed file: items of {total_size} bytes, file size is {len(data)}")
            item_data[item] = b"".join(extents)
        return item_data

    def _parse_item_properties(self) -> defaultdict[int, list[tuple[Box, bool]]]:
        boxes = parse_boxes(find_body(self._meta_boxes, b"iprp"))
        properties, item_properties = parse_boxes(find_body(boxes, b"ipco")), defaultdict(list)
        for body in (box.body for box in boxes if box.type == b"ipma"):
            reader = FieldReader(body[_FULL_BOX_HEADER_SIZE:])
            id_size, index_size = 4 if body[0] else 2, 1 + body[3] % 2
            for _ in range(reader.read_integer(4)):
                item = reader.read_integer(id_size)
                for _ in range(reader.read_integer(1)):
                    is_essential, index = divmod(reader.read_integer(index_size), 2 ** (8 * index_size - 1))
                    if index:
                        item_properties[item].append((properties[index - 1], bool(is_essential)))
        return item_properties

    def _parse_references(self) -> dict[tuple[bytes, int], list[int]]:
        body, references = find_body(self._meta_boxes, b"iref"), {}
        for type, fields in parse_boxes(body[_FULL_BOX_HEADER_SIZE:]):
            reader, id_size = FieldReader(fields), 4 if body[0] else 2
            source = reader.read_integer(id_size)
            references[type, source] = [reader.read_integer(id_size) for _ in range(reader.read_integer(2))]
        return references

    def _pack_meta(self, data_offset: int) -> Box:
        has_long_ids = max(self.item_types) > 0xFFFF
        id_size = 4 if has_long_ids else 2
        locations = [struct.pack(">B3xBx", 2 * has_long_ids, 0x44), len(self.item_data).to_bytes(id_size)]
        for item, data in self.item_data.items():
            locations += [item.to_bytes(id_size), bytes(2 * has_long_ids)]
            locations.append(struct.pack(">HHII", 0, 1, data_offset, len(data)))
            data_offset += len(data)

        indices: dict[Box, int] = {}
        items = sorted((item, properties) for item, properties in self.item_properties.items() if properties)
        associations = [struct.pack(">B2xBI", has_long_ids, 1, len(items))]
        for item, properties in items:
            associations += [item.to_bytes(id_size), len(properties).to_bytes(1)]
            for box, is_essential in properties:
                associations.append((is_essential << 15 | indices.setdefault(box, len(indices) + 1)).to_bytes(2))

        bodies = {
            b"iloc": b"".join(locations),
            b"iprp": pack_boxes([Box(b"ipco", pack_boxes(indices)), Box(b"ipma", b"".join(associations))]),
        }
        boxes = (Box(type, bodies.get(type, body)) for type, body in self._meta_boxes if type != b"idat")
        return Box(b"meta", bytes(_FULL_BOX_HEADER_SIZE) + pack_boxes(boxes))
