package media

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"image"
	"io"
	"iter"
	"slices"

	"golang.org/x/image/webp"
)

func readWebP(data []byte) (header, error) {
	const riffBytes = 12
	config, err := webp.DecodeConfig(bytes.NewReader(data))
	if err != nil {
		return header{}, err
	}
	h := header{size: size{config.Width, config.Height}, scratch: 1.5}
	var frame []byte
	for name, chunk := range webpChunks(data[riffBytes:]) {
		switch name {
		case "EXIF":
			h.orientation = readOrientation(chunk)
		case "ANMF":
			if frame == nil {
				frame = chunk
			}
			fallthrough
		case "VP8L", "ALPH":
			h.scratch = 8 // The lossless decoder has four bytes a pixel, and a copy to unpack a palette.
		}
	}
	h.decode = func(ctx context.Context) (*raster, error) {
		if frame != nil {
			return decodeWebPFrame(ctx, frame, h.size)
		}
		return decodeWebP(interruptible(ctx, data))
	}
	return h, nil
}

// webpChunks yields the name and the data of each whole chunk.
func webpChunks(data []byte) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		for rest := data; len(rest) >= 8; {
			end := 8 + int64(binary.LittleEndian.Uint32(rest[4:]))
			if end > int64(len(rest)) || !yield(string(rest[:4]), rest[8:end]) {
				return
			}
			rest = rest[min(end+end&1, int64(len(rest))):]
		}
	}
}

// decodeWebPFrame decodes a frame of an animation. The library reads only stills, so
// the frame's chunks are given the header of one.
func decodeWebPFrame(ctx context.Context, frame []byte, canvas size) (*raster, error) {
	const headerBytes, hasAlpha = 16, 1 << 4
	if len(frame) < headerBytes {
		return nil, io.ErrUnexpectedEOF
	}
	field := func(i int) int { return int(binary.LittleEndian.Uint32(frame[3*i:]) & 0xffffff) }
	at, chunks := image.Pt(2*field(0), 2*field(1)), frame[headerBytes:]
	if at.X+field(2) >= canvas.width || at.Y+field(3) >= canvas.height {
		return nil, errors.New("its first frame does not fit its canvas")
	}
	var flags [4]byte
	if bytes.HasPrefix(chunks, []byte("ALPH")) {
		flags[0] = hasAlpha
	}
	form := slices.Concat([]byte("WEBPVP8X\x0a\x00\x00\x00"), flags[:], frame[6:12])
	start := append(binary.LittleEndian.AppendUint32([]byte("RIFF"), uint32(len(form)+len(chunks))), form...)
	r, err := decodeWebP(io.MultiReader(bytes.NewReader(start), interruptible(ctx, chunks)))
	if err != nil {
		return nil, err
	}
	return r.onCanvas(canvas, at, white), nil
}

func decodeWebP(file io.Reader) (*raster, error) {
	m, err := webp.Decode(file)
	if err != nil {
		return nil, err
	}
	libwebp := chroma{2, 2, true, [2][2]int32{{8, 8}, {8, 8}}}
	switch m := m.(type) {
	case *image.YCbCr:
		return fromYCbCr(m, libwebp, webpColours), nil
	case *image.NYCbCrA:
		r := fromYCbCr(&m.YCbCr, libwebp, webpColours)
		for y := range r.height {
			row, alpha := r.row(y), m.A[y*m.AStride:]
			for i := range row {
				row[i] = onWhite(row[i], alpha[i/3])
			}
		}
		return r, nil
	}
	return flatten(m), nil
}

// webpColours is BT.601's conversion, at libwebp's precision. Its luma runs from 16 to
// 235, where Go's image package assumes JPEG's 0 to 255.
func webpColours(rgb, luma, cb, cr []byte) {
	for x := range luma {
		y, b, r := int32(luma[x])*19077>>8, int32(cb[x]), int32(cr[x])
		*(*[3]byte)(rgb[3*x:]) = [3]byte{
			clamp((y + r*26149>>8 - 14234) >> 6), clamp((y - b*6419>>8 - r*13320>>8 + 8708) >> 6), clamp((y + b*33050>>8 - 17685) >> 6),
		}
	}
}
