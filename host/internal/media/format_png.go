package media

import (
	"bytes"
	"context"
	"encoding/binary"
	"image/png"
)

func readPNG(data []byte) (header, error) {
	const signatureBytes, depthAt, interlaceAt = 8, 24, 28
	config, err := png.DecodeConfig(bytes.NewReader(data))
	if err != nil {
		return header{}, err
	}
	h := header{size: size{config.Width, config.Height}, scratch: 4}
	if data[depthAt] == 16 {
		h.scratch *= 2
	}
	if data[interlaceAt] != 0 {
		h.scratch *= 2 // Each pass is decoded apart, and then merged.
	}
	// A chunk is a length, a name, the data and a checksum.
	for rest := data[signatureBytes:]; len(rest) >= 12; {
		length := int64(binary.BigEndian.Uint32(rest))
		if length > int64(len(rest)-12) {
			break
		}
		if string(rest[4:8]) == "eXIf" {
			h.orientation = readOrientation(rest[8 : 8+length])
			break
		}
		rest = rest[12+length:]
	}
	h.decode = func(ctx context.Context) (*raster, error) {
		m, err := png.Decode(interruptible(ctx, data))
		if err != nil {
			return nil, err
		}
		return flatten(m), nil
	}
	return h, nil
}
