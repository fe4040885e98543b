// Package media turns the images of a request into what a vision tower takes.
//
// A [Loader] gets an image's bytes, and reads only its header. From that, a
// [Processor] makes a [Plan], which knows the image's tokens, so that a prompt that
// is too long costs no decoding. [Plan.Tiles] then decodes, resizes and cuts it.
//
// Memory and processor time are counted on the account in the context.
package media

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
)

// The limits of one image.
const (
	// MaxBytes bounds its file.
	MaxBytes = 32 << 20
	// maxPixels admits the photographs of a 64-megapixel camera.
	maxPixels = 1 << 26
	// maxSide bounds the tables of a resize, which grow with a side and not with the area.
	maxSide = 1<<16 - 1
)

var errTooManyBytes = fmt.Errorf("it has more than %d MiB, which is the limit for an image", MaxBytes>>20)

// File is an image whose header has been read.
type File struct {
	format string
	header
}

// header is what a format's reader finds without decoding.
type header struct {
	// size is as stored, before the orientation is applied.
	size
	orientation orientation
	// scratch is the bytes that the decoder takes for each pixel, beside the result.
	scratch float64
	decode  func(context.Context) (*raster, error)
}

type size struct{ width, height int }

func (s size) pixels() int { return s.width * s.height }

// format is a kind of file. One without a reader is listed so that a refusal can name it.
type format struct {
	name string
	// signature matches the start of a file, in which each byte is a character.
	signature *regexp.Regexp
	read      func([]byte) (header, error)
}

var formats = []format{
	{"PNG", regexp.MustCompile(`^\x89PNG`), readPNG},
	{"JPEG", regexp.MustCompile(`^\xff\xd8\xff`), readJPEG},
	{"WebP", regexp.MustCompile(`(?s)^RIFF....WEBP`), readWebP},
	{"GIF", regexp.MustCompile(`^GIF8[79]a`), readGIF},
	{"BMP", regexp.MustCompile(`^BM`), nil},
	{"TIFF", regexp.MustCompile(`^(II[*+]\x00|MM\x00[*+])`), nil},
	{"AVIF", regexp.MustCompile(`(?s)^....ftypavi[fs]`), nil},
	{"HEIC", regexp.MustCompile(`(?s)^....ftyp(hei|hev|mif1|msf1)`), nil},
	{"video", regexp.MustCompile(`(?s)^(....ftyp|\x1a\x45\xdf\xa3)`), nil},
	{"JPEG XL", regexp.MustCompile(`^(\xff\x0a|\x00\x00\x00\x0cJXL)`), nil},
	{"JPEG 2000", regexp.MustCompile(`^(\xff\x4f\xff\x51|\x00\x00\x00\x0cjP)`), nil},
	{"ICO", regexp.MustCompile(`^\x00\x00\x01\x00`), nil},
	{"PDF", regexp.MustCompile(`^%PDF`), nil},
	{"HTML", regexp.MustCompile(`(?i)^\s*<(!doctype html|html)`), nil},
	{"SVG", regexp.MustCompile(`(?s)^(\xef\xbb\xbf)?\s*(<.*)?<svg`), nil},
}

// Open reads the header of an image, and checks it against the limits. The file's
// bytes decide its format. They must not change while the File is in use.
func Open(data []byte) (*File, error) {
	const supported = "Send PNG, JPEG, WebP or GIF"
	switch {
	case len(data) == 0:
		return nil, errors.New("it is empty")
	case len(data) > MaxBytes:
		return nil, errTooManyBytes
	}
	var start []rune
	for _, b := range data[:min(len(data), 512)] {
		start = append(start, rune(b))
	}
	for _, f := range formats {
		if !f.signature.MatchString(string(start)) {
			continue
		}
		if f.read == nil {
			return nil, fmt.Errorf("its format is %s, which is not supported. %s", f.name, supported)
		}
		h, err := f.read(data)
		switch {
		case err != nil:
			return nil, unreadable(f.name, err)
		case h.width < 1 || h.height < 1:
			return nil, fmt.Errorf("it is %d x %d pixels, so it shows nothing", h.width, h.height)
		case h.width > maxSide || h.height > maxSide || h.pixels() > maxPixels:
			return nil, fmt.Errorf("it is %d x %d pixels, but the limits are %d in all and %d on a side. Scale it down", h.width, h.height, maxPixels, maxSide)
		}
		return &File{f.name, h}, nil
	}
	return nil, errors.New("it is not in any known image format. " + supported)
}

func unreadable(format string, err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("this %s file is cut short", format)
	}
	return fmt.Errorf("this %s file cannot be decoded: %w", format, err)
}

// upright returns the size of the picture as it is meant to be seen.
func (f *File) upright() size { return f.orientation.size(f.size) }

// decodeBytes returns the most memory that [File.raster] takes.
func (f *File) decodeBytes() int64 {
	perPixel := f.scratch + 3
	if f.orientation.turns() {
		perPixel += 3
	}
	return int64(perPixel * float64(f.pixels()))
}

// raster decodes the picture, and turns it upright.
func (f *File) raster(ctx context.Context) (*raster, error) {
	r, err := f.decode(ctx)
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case err != nil:
		return nil, unreadable(f.format, err)
	}
	return f.orientation.apply(r), nil
}

// interruptible returns a reader of data that fails once ctx has ended, which is the
// only way to stop a decoder.
func interruptible(ctx context.Context, data []byte) io.Reader {
	return contextReader{ctx, bytes.NewReader(data)}
}

type contextReader struct {
	ctx    context.Context
	reader io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	// Reads are short, because a few bytes can stand for a great many pixels.
	return r.reader.Read(p[:min(len(p), 512)])
}
