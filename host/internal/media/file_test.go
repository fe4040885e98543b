package media

import (
	"bytes"
	"context"
	"encoding/binary"
	"hash/crc32"
	"image/png"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func sample(t testing.TB, name string) []byte {
	data, err := os.ReadFile(filepath.Join("testdata/files", name))
	require.NoError(t, err)
	return data
}

func sampleNames(t testing.TB) (names []string) {
	entries, err := os.ReadDir("testdata/files")
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	require.NotEmpty(t, names)
	return names
}

func decode(ctx context.Context, data []byte) (*raster, error) {
	f, err := Open(data)
	if err != nil {
		return nil, err
	}
	return f.raster(ctx)
}

func TestEachKindOfFileDecodesAsInPillow(t *testing.T) {
	for _, name := range sampleNames(t) {
		t.Run(name, func(t *testing.T) {
			data, err := os.ReadFile("testdata/decoded/" + name + ".png")
			require.NoError(t, err)
			want, err := png.Decode(bytes.NewReader(data))
			require.NoError(t, err)
			f, err := Open(sample(t, name))
			require.NoError(t, err)
			got, err := f.raster(t.Context())
			require.NoError(t, err)
			require.Equal(t, size{want.Bounds().Dx(), want.Bounds().Dy()}, got.size)
			assert.Equal(t, got.size, f.upright(), "the header gives the size")

			worst, sum := 0, 0
			for i := range got.pixels() {
				r, g, b, _ := want.At(i%got.width, i/got.width).RGBA()
				for c, value := range []uint32{r, g, b} {
					off := int(value>>8) - int(got.rgb[3*i+c])
					worst, sum = max(worst, off, -off), sum+max(off, -off)
				}
			}
			mean := float64(sum) / float64(len(got.rgb))
			t.Logf("worst %d, mean %.3f", worst, mean)
			if f.format == "JPEG" { // The standard leaves the inverse transform's rounding open.
				assert.LessOrEqual(t, worst, 3)
				assert.Less(t, mean, 0.1)
			} else {
				assert.Zero(t, worst)
			}
		})
	}
}

// claiming returns a PNG whose header claims a size.
func claiming(t *testing.T, width, height uint32) []byte {
	data := sample(t, "rgb.png")
	binary.BigEndian.PutUint32(data[16:], width)
	binary.BigEndian.PutUint32(data[20:], height)
	binary.BigEndian.PutUint32(data[29:], crc32.ChecksumIEEE(data[12:29]))
	return data
}

func TestAHeaderIsEnoughToRefuseAFile(t *testing.T) {
	progressive := sample(t, "progressive.jpg")
	lastScan, end := bytes.LastIndex(progressive, []byte{0xff, 0xda}), len(progressive)-2
	for want, data := range map[string][]byte{
		"it is empty":               nil,
		"not in any known image":    []byte("hello"),
		"its format is BMP":         []byte("BM6\x00"),
		"its format is TIFF":        []byte("II*\x00\x08"),
		"its format is AVIF":        []byte("\x00\x00\x00\x1cftypavif"),
		"its format is HEIC":        []byte("\x00\x00\x00\x18ftypheic"),
		"its format is video":       []byte("\x00\x00\x00\x18ftypisom"),
		"its format is PDF":         []byte("%PDF-1.7"),
		"its format is SVG":         []byte("<?xml version=\"1.0\"?>\n<svg>"),
		"its format is HTML":        []byte("\n<!DOCTYPE html><svg>"),
		"PNG file is cut short":     sample(t, "rgb.png")[:20],
		"more than 32 MiB":          append(sample(t, "rgb.png"), make([]byte, MaxBytes)...),
		"8193 x 8192 pixels, but":   claiming(t, 8193, 8192),
		"1 x 65536 pixels, but":     claiming(t, 1, 65536),
		"0 x 0 pixels":              []byte("GIF89a\x00\x00\x00\x00\x00\x00\x00"),
		"arithmetic coding":         bytes.Replace(sample(t, "444.jpg"), []byte{0xff, 0xc0}, []byte{0xff, 0xc9}, 1),
		"110 scans, but the limit ": slices.Concat(progressive[:end], bytes.Repeat(progressive[lastScan:end], 100), progressive[end:]),
	} {
		_, err := Open(data)
		assert.ErrorContains(t, err, want)
	}
	_, err := Open(claiming(t, 8192, 8192))
	assert.NoError(t, err)
}

func TestAFileThatIsCutShortIsRefused(t *testing.T) {
	for _, name := range []string{"rgb.png", "420.jpg", "progressive.jpg", "lossy.webp", "lossless.webp", "interlaced.gif"} {
		data := sample(t, name)
		for _, length := range []int{len(data) / 3, len(data) * 9 / 10} {
			_, err := decode(t.Context(), data[:length])
			assert.ErrorContains(t, err, "this ", name)
		}
	}
}

func TestADecoderStopsWhenItsClientLeaves(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, name := range sampleNames(t) {
		f, err := Open(sample(t, name))
		require.NoError(t, err)
		_, err = f.decode(ctx)
		assert.ErrorContains(t, err, context.Canceled.Error(), name)
	}
}

func FuzzAFileDecodesToItsHeadersSizeOrFails(f *testing.F) {
	for _, name := range sampleNames(f) {
		f.Add(sample(f, name))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		file, err := Open(data)
		if err != nil || file.pixels() > 1<<18 {
			return
		}
		if r, err := file.raster(t.Context()); err == nil {
			require.Equal(t, file.upright(), r.size)
		}
	})
}
