package media

import (
	"bytes"
	"encoding/binary"
)

// orientation is EXIF's tag of that name. The values 2 to 8 say how to turn or mirror
// the stored picture, and any other leaves it alone.
type orientation int

// readOrientation finds the tag in an EXIF block. A damaged block has none, since
// viewers show such a picture as it is stored.
func readOrientation(exif []byte) orientation {
	const tag, entryBytes, typeLong = 0x112, 12, 4
	tiff := bytes.TrimPrefix(exif, []byte(exifPrefix))
	if len(tiff) < 8 {
		return 0
	}
	var order binary.ByteOrder = binary.BigEndian
	if tiff[0] == 'I' {
		order = binary.LittleEndian
	}
	directory := tiff[min(int64(order.Uint32(tiff[4:])), int64(len(tiff))):]
	if len(directory) < 2 {
		return 0
	}
	entries := directory[2:]
	for i := range min(int(order.Uint16(directory)), len(entries)/entryBytes) {
		switch entry := entries[i*entryBytes:]; {
		case order.Uint16(entry) != tag:
		case order.Uint16(entry[2:]) == typeLong:
			return orientation(order.Uint32(entry[8:]))
		default:
			return orientation(order.Uint16(entry[8:]))
		}
	}
	return 0
}

const exifPrefix = "Exif\x00\x00"

func (o orientation) turns() bool      { return o >= 2 && o <= 8 }
func (o orientation) transposes() bool { return o >= 5 && o <= 8 }

func (o orientation) size(stored size) size {
	if o.transposes() {
		return size{stored.height, stored.width}
	}
	return stored
}

func (o orientation) apply(stored *raster) *raster {
	if !o.turns() {
		return stored
	}
	// A step to the right or down in the result is this many bytes in what is stored.
	corner, right, down := 0, 3, 3*stored.width
	if o == 2 || o == 3 || o == 7 || o == 8 {
		corner, right = corner+right*(stored.width-1), -right
	}
	if o == 3 || o == 4 || o == 6 || o == 7 {
		corner, down = corner+down*(stored.height-1), -down
	}
	if o.transposes() {
		right, down = down, right
	}
	r := newRaster(o.size(stored.size))
	for y := range r.height {
		row := r.row(y)
		for x := range r.width {
			*(*[3]byte)(row[3*x:]) = [3]byte(stored.rgb[corner+y*down+x*right:])
		}
	}
	return r
}
