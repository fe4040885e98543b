package media

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"image"
	"image/jpeg"
	"iter"
)

// maxScans bounds a progressive JPEG, which usually has ten. A scan of a few bytes
// makes the decoder visit the whole picture.
const maxScans = 64

func readJPEG(data []byte) (header, error) {
	const baseline, extended, progressive, startOfScan, app1 = 0xc0, 0xc1, 0xc2, 0xda, 0xe1
	var h header
	scans := 0
	for marker, segment := range jpegSegments(data) {
		switch marker {
		case baseline, extended:
			h.scratch = jpegScratch(segment, 1)
		case progressive:
			h.scratch = jpegScratch(segment, 5) // Each sample's coefficient is kept too.
		case 0xc3, 0xc5, 0xc6, 0xc7, 0xc9, 0xca, 0xcb, 0xcd, 0xce, 0xcf:
			return h, errors.New("lossless, hierarchical and arithmetic coding are not supported")
		case startOfScan:
			scans++
		case app1:
			if h.orientation == 0 && bytes.HasPrefix(segment, []byte(exifPrefix)) {
				h.orientation = readOrientation(segment)
			}
		}
	}
	if scans > maxScans {
		return h, fmt.Errorf("it has %d scans, but the limit is %d", scans, maxScans)
	}
	config, err := jpeg.DecodeConfig(bytes.NewReader(data))
	h.size = size{config.Width, config.Height}
	h.decode = func(ctx context.Context) (*raster, error) {
		m, err := jpeg.Decode(interruptible(ctx, data))
		if err != nil {
			return nil, err
		}
		if planes, ok := m.(*image.YCbCr); ok {
			return fromYCbCr(planes, jpegChroma(planes), jpegColours), nil
		}
		return flatten(m), nil
	}
	return h, err
}

// jpegSegments yields the marker and the data of each segment, up to the end of the
// first picture. It passes over the coded data between them.
func jpegSegments(data []byte) iter.Seq2[byte, []byte] {
	const firstRestart, startOfImage, endOfImage = 0xd0, 0xd8, 0xd9
	return func(yield func(byte, []byte) bool) {
		for rest := data; ; {
			_, rest, _ = bytes.Cut(rest, []byte{0xff})
			if len(rest) < 3 || rest[0] == endOfImage {
				return
			}
			marker := rest[0]
			if marker == 0 || marker == 0xff || marker >= firstRestart && marker <= startOfImage {
				continue
			}
			end := 1 + int(binary.BigEndian.Uint16(rest[1:]))
			if end < 3 || end > len(rest) || !yield(marker, rest[3:end]) {
				return
			}
			rest = rest[end:]
		}
	}
}

// jpegScratch returns the decoder's bytes for each pixel of a frame, if it takes
// perSample for each sample.
func jpegScratch(frame []byte, perSample float64) float64 {
	const firstFactors, componentBytes = 7, 3
	components, blocks, most := 0, 0, 1
	for i := firstFactors; i < len(frame); i += componentBytes {
		n := int(frame[i]>>4) * int(frame[i]&15)
		components, blocks, most = components+1, blocks+n, max(most, n)
	}
	scratch := perSample * float64(blocks) / float64(most)
	if components == 4 {
		scratch += 4 // The planes are joined into a CMYK picture.
	}
	return scratch
}

// jpegChroma follows libjpeg-turbo, which Pillow uses.
func jpegChroma(m *image.YCbCr) chroma {
	wide := m.Rect.Dx() > 4
	switch m.SubsampleRatio {
	case image.YCbCrSubsampleRatio420:
		return chroma{2, 2, wide, [2][2]int32{{8, 7}, {8, 7}}}
	case image.YCbCrSubsampleRatio422:
		return chroma{2, 1, wide, [2][2]int32{{4, 8}, {4, 8}}}
	case image.YCbCrSubsampleRatio440:
		return chroma{1, 2, true, [2][2]int32{{4, 4}, {8, 8}}}
	case image.YCbCrSubsampleRatio411:
		return chroma{across: 4, down: 1}
	case image.YCbCrSubsampleRatio410:
		return chroma{across: 4, down: 2}
	}
	return chroma{across: 1, down: 1}
}

// jpegColours is JFIF's conversion, with 16 bits of fraction.
func jpegColours(rgb, luma, cb, cr []byte) {
	for x := range luma {
		y, b, r := int32(luma[x])<<16+1<<15, int32(cb[x])-128, int32(cr[x])-128
		*(*[3]byte)(rgb[3*x:]) = [3]byte{clamp((y + 91881*r) >> 16), clamp((y - 22554*b - 46802*r) >> 16), clamp((y + 116130*b) >> 16)}
	}
}
