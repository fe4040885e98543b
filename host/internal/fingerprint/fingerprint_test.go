package fingerprint

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	small = "config.json"
	large = "1.safetensors"
	// linked is a symbolic link, as every file in the hub's cache is.
	linked = "2.safetensors"
	nested = "shards/3"
	index  = "model.safetensors.index.json"
)

// checkpoint is a folder to change. Each method lets the file system's clock tick
// first, as it would between a real start-up and a real change.
type checkpoint struct {
	t   *testing.T
	dir string
}

func newCheckpoint(t *testing.T) checkpoint {
	c := checkpoint{t, filepath.Join(t.TempDir(), "model")}
	require.NoError(t, os.MkdirAll(c.path("shards"), 0o700))
	for name, content := range map[string]string{
		small: "A", large: "A", "../a": "A", "../b": "B", nested: "A", "vendor.bin": "A", "tokenizer_config.json": "A", "serve.log": "A",
		index: `{"weight_map": {"x": "1.safetensors", "y": "2.safetensors", "z": "shards/3"}}`,
	} {
		require.NoError(t, os.WriteFile(c.path(name), []byte(content), 0o600))
	}
	require.NoError(t, os.Truncate(c.path(large), startupBytes+1))
	require.NoError(t, os.Symlink("../a", c.path(linked)))
	return c
}

func (c checkpoint) path(name string) string { return filepath.Join(c.dir, name) }

func (c checkpoint) do(change func() error) {
	time.Sleep(20 * time.Millisecond)
	require.NoError(c.t, change())
}

// overwrite replaces a file's first byte, and restores its time of modification.
func (c checkpoint) overwrite(name string, b byte) {
	c.do(func() error {
		info, err := os.Stat(c.path(name))
		require.NoError(c.t, err)
		f, err := os.OpenFile(c.path(name), os.O_WRONLY, 0)
		require.NoError(c.t, err)
		_, err = f.Write([]byte{b})
		return errors.Join(err, f.Close(), os.Chtimes(c.path(name), info.ModTime(), info.ModTime()))
	})
}

func (c checkpoint) create(name string) {
	c.do(func() error { return os.WriteFile(c.path(name), []byte("new"), 0o600) })
}

func (c checkpoint) rename(from, to string) {
	c.do(func() error { return os.Rename(c.path(from), c.path(to)) })
}

func (c checkpoint) link(name, target string) {
	c.do(func() error { return errors.Join(os.Remove(c.path(name)), os.Symlink(target, c.path(name))) })
}

func (c checkpoint) touch(name string) {
	c.do(func() error {
		return errors.Join(os.Chmod(c.path(name), 0o640), os.Chtimes(c.path(name), time.Now(), time.Now()))
	})
}

func (c checkpoint) take() *Fingerprint {
	f, err := Take(c.t.Context(), c.dir)
	require.NoError(c.t, err)
	return f
}

func TestAChangedFileIsNamedAndNotLoaded(t *testing.T) {
	t.Parallel()
	cases := []struct {
		name, file string
		change     func(checkpoint)
	}{
		{"small file edited", small, func(c checkpoint) { c.overwrite(small, 'B') }},
		{"large file edited", large, func(c checkpoint) { c.overwrite(large, 'B') }},
		{"file that only the index names", nested, func(c checkpoint) { c.overwrite(nested, 'B') }},
		{"another format", "vendor.bin", func(c checkpoint) { c.overwrite("vendor.bin", 'B') }},
		{"replaced", small, func(c checkpoint) { c.rename("../b", small) }},
		{"link's target edited", linked, func(c checkpoint) { c.overwrite("../a", 'B') }},
		{"link pointed elsewhere", linked, func(c checkpoint) { c.link(linked, "../b") }},
		{"weights added", "model.safetensors", func(c checkpoint) { c.create("model.safetensors") }},
		{"index added", "new.safetensors.index.json", func(c checkpoint) { c.create("new.safetensors.index.json") }},
		{"description added", "quant_model_description.json", func(c checkpoint) { c.create("quant_model_description.json") }},
		{"one gone and one edited", nested, func(c checkpoint) { c.rename(small, "gone"); c.overwrite(nested, 'B') }},
		{"folder replaced", linked, func(c checkpoint) {
			other := newCheckpoint(t)
			other.link(linked, "../b")
			c.rename(large, "../kept")
			c.do(func() error {
				return errors.Join(os.RemoveAll(c.dir), os.Rename(other.dir, c.dir), os.Remove(c.path(large)))
			})
		}},
	}
	// All the changes come first, so that one wait serves them all.
	var checks []func()
	for _, tc := range cases {
		c := newCheckpoint(t)
		early, late := c.take(), c.take()
		late.HashLargeFiles(t.Context())
		tc.change(c)
		checks = append(checks, func() {
			for _, f := range []*Fingerprint{early, late} {
				err := f.Guard(t.Context(), func() error { return errors.New("loaded") })
				assert.ErrorIs(t, err, ErrChanged, tc.name)
				assert.ErrorContains(t, err, c.path(tc.file), tc.name)
			}
		})
	}
	time.Sleep(writeGrace)
	for _, check := range checks {
		check()
	}
}

func TestTheSameContentLoads(t *testing.T) {
	t.Parallel()
	c := newCheckpoint(t)
	f := c.take()
	loads := func(why string) {
		assert.EqualError(t, f.Guard(t.Context(), func() error { return errors.New("loaded") }), "loaded", why)
	}
	c.touch(small)
	c.link(linked, "../a")
	loads("small files were touched")

	for _, name := range []string{"serve.log", "tokenizer_config.json", "results.json", "pytorch_model.bin", ".model.safetensors"} {
		c.create(name)
	}
	loads("other files changed")

	f.HashLargeFiles(t.Context())
	c.touch(large)
	loads("a large file was touched after it had been hashed")

	c.rename(large, "away")
	err := f.Guard(t.Context(), nil)
	assert.ErrorIs(t, err, os.ErrNotExist)
	assert.ErrorContains(t, err, c.path(large))
	c.rename("away", large)
	loads("a file came back")
}

func TestALargeFileThatChangedBeforeItWasHashedIsNeverTrusted(t *testing.T) {
	t.Parallel()
	c := newCheckpoint(t)
	f := c.take()
	c.overwrite(large, 'B')
	f.HashLargeFiles(t.Context())
	assert.ErrorContains(t, f.Guard(t.Context(), nil), c.path(large))
}

func TestAChangeDuringTheLoadFailsItEvenIfUndone(t *testing.T) {
	t.Parallel()
	for file, change := range map[string]func(checkpoint){
		large:               func(c checkpoint) { c.overwrite(large, 'B') },
		small:               func(c checkpoint) { c.overwrite(small, 'B'); c.overwrite(small, 'A') },
		linked:              func(c checkpoint) { c.link(linked, "../b"); c.link(linked, "../a") },
		"model.safetensors": func(c checkpoint) { c.create("model.safetensors") },
		".":                 func(c checkpoint) { c.rename(".", "../away"); c.rename("../away", ".") },
	} {
		c := newCheckpoint(t)
		err := c.take().Guard(t.Context(), func() error { change(c); return nil })
		assert.ErrorContains(t, err, c.path(file)+" changed while the model was being loaded")
	}

	c := newCheckpoint(t)
	assert.NoError(t, c.take().Guard(t.Context(), func() error { c.create("out.jsonl"); return nil }))
}

func TestLeftoversOfTrainingMayBeDeleted(t *testing.T) {
	t.Parallel()
	c := newCheckpoint(t)
	require.NoError(t, os.WriteFile(c.path("optimizer.pt"), []byte("state"), 0o600))
	f, err := Take(t.Context(), c.dir)
	require.NoError(t, err)
	require.NoError(t, os.Remove(c.path("optimizer.pt")))
	assert.NoError(t, f.Guard(t.Context(), func() error { return nil }))
}
