package media

import (
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/host/internal/budget"
)

const (
	smolVLM = `{"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 512}, "size": {"longest_edge": 2048}, "image_seq_len": 64}`
	qwen    = `{"image_processor_type": "Qwen2VLImageProcessor"}`
)

// load returns the processor of a checkpoint with these files. An empty one is missing.
func load(t testing.TB, preprocessor, processor, kwargs string) (*Processor, error) {
	dir := t.TempDir()
	for name, text := range map[string]string{"preprocessor_config.json": preprocessor, "processor_config.json": processor} {
		if text != "" {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		}
	}
	return LoadProcessor(dir, kwargs)
}

// pattern is the picture of that name in scripts/fixtures/media.py.
func pattern(s size) *File {
	r := newRaster(s)
	for i := range s.pixels() {
		x, y := i%s.width, i/s.width
		copy(r.rgb[3*i:], []byte{byte(x*x*7 + y*y*13 + x*y), byte(x + 2*y), byte((x/5 + y/3) % 2 * 255)})
	}
	return &File{header: header{size: s, decode: func(context.Context) (*raster, error) { return r, nil }}}
}

func plan(t testing.TB, config, kwargs string, s size) *Plan {
	p, err := load(t, config, "", kwargs)
	require.NoError(t, err)
	planned, err := p.Plan(pattern(s))
	require.NoError(t, err)
	return planned
}

func TestTilesHaveTheBytesOfTransformers(t *testing.T) {
	var groups []struct {
		Config, Kwargs json.RawMessage
		Cases          []struct {
			Size, Tile [2]int
			Tiles      int
			CRC32      uint32
			Last       [3]float32
		}
	}
	data, err := os.ReadFile("testdata/processed.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &groups))
	require.NotEmpty(t, groups)
	for i, group := range groups {
		for _, want := range group.Cases {
			t.Run(fmt.Sprint(i, want.Size), func(t *testing.T) {
				p := plan(t, string(group.Config), string(group.Kwargs), size{want.Size[0], want.Size[1]})
				tiles, err := p.Tiles(t.Context())
				require.NoError(t, err)
				require.Len(t, tiles, want.Tiles)
				assert.Equal(t, want.Tiles, strings.Count(p.Text(), p.processor.Placeholder))
				assert.EqualValues(t, 3*want.Tiles*want.Tile[0]*want.Tile[1], p.Bytes())
				var sum uint32
				for _, tile := range tiles {
					assert.Equal(t, want.Tile, [2]int{tile.Width, tile.Height})
					assert.Equal(t, tile.Width*tile.Height, tile.Len*p.processor.TokenSide*p.processor.TokenSide)
					sum = crc32.Update(sum, crc32.IEEETable, tile.RGB)
				}
				assert.Equal(t, want.CRC32, sum)
				last := tiles[len(tiles)-1]
				for c, value := range last.RGB[len(last.RGB)-3:] {
					assert.InDelta(t, want.Last[c], (float32(value)-last.Mean[c])/last.Std[c], 1e-6)
				}
			})
		}
	}
}

func TestIdefics3NamesEachTile(t *testing.T) {
	const f = "<fake_token_around_image>"
	assert.Equal(t, f+"<global-img><image>"+f, plan(t, smolVLM, `{"do_image_splitting": false}`, size{9, 9}).Text())
	assert.Equal(t, f+"<row_1_col_1><image>\n"+f+"<row_2_col_1><image>\n\n"+f+"<global-img><image>"+f,
		plan(t, smolVLM, `{"size": {"longest_edge": 1024}}`, size{10, 30}).Text())
}

func TestNoTileHasMoreThanMaxPixels(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := newQwenVL()
		f.MinPixels, f.MaxPixels = rapid.IntRange(1, 1<<20).Draw(t, "min"), rapid.IntRange(1, 1<<20).Draw(t, "max")
		p, err := build(f)
		require.NoError(t, err)
		height := rapid.IntRange(1, 3000).Draw(t, "height")
		l, err := p.layout(size{rapid.IntRange(height, qwenMaxAspect*height).Draw(t, "width"), height})
		require.NoError(t, err)
		assert.LessOrEqual(t, l.tile.pixels(), p.MaxPixels)
		assert.Positive(t, l.tile.pixels())
	})
}

func TestAHashFollowsThePixelsTheirShapeAndTheirNormalisation(t *testing.T) {
	hash := func(config string, s size, first byte) [32]byte {
		r := newRaster(s)
		r.rgb[0] = first
		return plan(t, config, "", s).image(r).Hash
	}
	base := hash(qwen, size{56, 112}, 0)
	assert.Equal(t, base, hash(qwen, size{56, 112}, 0))
	assert.NotEqual(t, base, hash(qwen, size{56, 112}, 1))
	assert.NotEqual(t, base, hash(qwen, size{112, 56}, 0))
	assert.NotEqual(t, base, hash(`{"image_processor_type": "Qwen2VLImageProcessor", "image_mean": 0.5}`, size{56, 112}, 0))
}

func TestBothVersionsSpellingsAreRead(t *testing.T) {
	for name, c := range map[string]struct {
		preprocessor, processor, kwargs string
		side, pixels                    int
	}{
		"two files": {`{"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 512}}`, `{"image_seq_len": 64}`, "", 64, 512 * 512},
		"nested, which wins": {qwen, `{"image_seq_len": 81, "video_processor": {"do_resize": false},
			"image_processor": {"image_processor_type": "SmolVLMImageProcessor", "max_image_size": {"longest_edge": 378.0}}}`, "", 42, 378 * 378},
		"fast, with nulls": {`{"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16, "max_pixels": null, "do_center_crop": null,
			"size": {"shortest_edge": 4, "longest_edge": 500000, "height": null}}`, "", "", 32, 500000},
		"max_pixels over size": {`{"processor_class": "Qwen2_5_VLProcessor", "max_pixels": 400000, "size": {"longest_edge": 500000}}`, "", "", 28, 400000},
		"kwargs over the file": {`{"processor_class": "Qwen3VLProcessor", "max_pixels": 400000}`, "", `{"size": {"longest_edge": 300000}}`, 28, 300000},
	} {
		p, err := load(t, c.preprocessor, c.processor, c.kwargs)
		require.NoError(t, err, name)
		assert.Equal(t, [2]int{c.side, c.pixels}, [2]int{p.TokenSide, p.MaxPixels}, name)
	}
}

func TestASettingThatIsLackingIsRefusedByName(t *testing.T) {
	with := func(config, setting string) string { return strings.TrimSuffix(config, "}") + "," + setting + "}" }
	for want, c := range map[string][2]string{
		"has no image processor":                  {"", ""},
		"preprocessor_config.json: not valid":     {"{", ""},
		`image_processor_type is "CLIPImage`:      {`{"image_processor_type": "CLIPImageProcessor"}`, ""},
		"do_resize is false":                      {with(qwen, `"do_resize": false`), ""},
		"do_center_crop is true":                  {with(qwen, `"do_center_crop": true`), ""},
		"resample is 0":                           {with(qwen, `"resample": 0`), ""},
		"image_mean and image_std must":           {with(qwen, `"image_mean": [1, 2]`), ""},
		"image_std is [0 0 0]":                    {with(qwen, `"image_std": 0`), ""},
		"image_seq_len is 60":                     {with(smolVLM, `"image_seq_len": 60`), ""},
		`--mm-processor-kwargs: size has "height`: {smolVLM, `{"size": {"height": 5, "width": 5}}`},
		`"max_pixels" is not supported`:           {smolVLM, `{"max_pixels": 5}`},
		`"fps" is not supported`:                  {qwen, `{"fps": 2}`},
		"max_pixels is 0":                         {qwen, `{"max_pixels": 0}`},
		"min_pixels must be a whole number":       {qwen, `{"min_pixels": "many"}`},
	} {
		_, err := load(t, c[0], "", c[1])
		assert.ErrorContains(t, err, want)
	}
	p, err := load(t, qwen, "", "")
	require.NoError(t, err)
	_, err = p.Plan(pattern(size{201, 1}))
	assert.ErrorContains(t, err, "at most 200 times")
}

func TestDecodingIsChargedWhileItLasts(t *testing.T) {
	p := plan(t, qwen, "", size{560, 560})
	for limit, want := range map[int64]error{1 << 20: budget.ErrTooLarge, 8 << 20: nil} {
		b := budget.New(limit)
		ctx, _ := b.Open(t.Context())
		_, err := p.Tiles(ctx)
		assert.ErrorIs(t, err, want)
		assert.Zero(t, b.Used())
	}
}

func BenchmarkSmolVLMTiles(b *testing.B) {
	p := plan(b, smolVLM, "", size{640, 480})
	for b.Loop() {
		_, err := p.Tiles(b.Context())
		require.NoError(b, err)
	}
}
