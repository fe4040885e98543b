package hub

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestFolderResolvesToItsAbsolutePath(t *testing.T) {
	root := t.TempDir()
	t.Chdir(root)
	for _, name := range []string{"model.safetensors", "pytorch_model.bin", "model.gguf"} {
		require.NoError(t, writeFile(filepath.Join("acme/tiny", name), ""))
	}
	hub := newMockHub(t, modelFiles())

	dir, err := Resolve(t.Context(), "acme/tiny", hub.options())
	require.NoError(t, err)
	assert.Equal(t, filepath.Join(root, "acme/tiny"), dir)
	assert.Empty(t, hub.takeRequests(""))
}

func TestBadModelArgumentGetsOneClearLine(t *testing.T) {
	t.Chdir(t.TempDir())
	for path, content := range map[string]string{
		"q4.GGUF": "", "renamed": "GGUF\x03", "notes.txt": "hello",
		"gguf/q4.gguf": "", "torch/config.json": "{}", "torch/pytorch_model-00001-of-00002.bin": "",
	} {
		require.NoError(t, writeFile(path, content))
	}
	hub := newMockHub(t, modelFiles())
	for _, tc := range []struct{ model, revision, want string }{
		{"q4.GGUF", "", "is truncated"},
		{"renamed", "", "is truncated"},
		{"notes.txt", "", "is a file; give the folder"},
		{"gguf", "", "q4.gguf: the file is truncated"},
		{"torch", "", "only pytorch_model.bin"},
		{"./absent", "", "does not exist"},
		{"models/acme/absent", "", "does not exist"},
		{"", "", "neither a folder nor a hub name"},
		{"two words", "", "neither a folder nor a hub name"},
		{"acme--tiny", "", "neither a folder nor a hub name"},
		{"acme/..", "", "neither a folder nor a hub name"},
		{"https://hub.example/acme/tiny", "", "a name looks like owner/model"},
		{testRepo, "../../outside", "not a branch, tag or commit"},
	} {
		t.Run(tc.model, func(t *testing.T) {
			opts := hub.options()
			opts.Revision = tc.revision
			_, err := Resolve(t.Context(), tc.model, opts)
			assertOneLine(t, err, tc.want)
		})
	}
	assert.Empty(t, hub.takeRequests(""))
}

func TestEnvironmentFollowsHuggingFaceHub(t *testing.T) {
	home := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(home, "token"), []byte("saved\n"), 0o600))
	type vars = map[string]string
	for name, tc := range map[string]struct {
		vars    vars
		want    environment
		wantErr string
	}{
		"home":                 {vars: vars{"HOME": "/h"}, want: environment{cacheDir: "/h/.cache/huggingface/hub"}},
		"xdg":                  {vars: vars{"HOME": "/h", "XDG_CACHE_HOME": "/x"}, want: environment{cacheDir: "/x/huggingface/hub"}},
		"hf home":              {vars: vars{"HOME": "/h", "XDG_CACHE_HOME": "/x", "HF_HOME": "~/hf"}, want: environment{cacheDir: "/h/hf/hub"}},
		"token file":           {vars: vars{"HF_HOME": home, "HF_HUB_CACHE": "/c"}, want: environment{cacheDir: "/c", token: "saved"}},
		"token":                {vars: vars{"HF_HOME": home, "HF_TOKEN": "given"}, want: environment{cacheDir: home + "/hub", token: "given"}},
		"offline":              {vars: vars{"HF_HUB_CACHE": "/c", "HF_HUB_OFFLINE": "true"}, want: environment{cacheDir: "/c", offline: true}},
		"online":               {vars: vars{"HF_HUB_CACHE": "/c", "HF_HUB_OFFLINE": "0"}, want: environment{cacheDir: "/c"}},
		"transformers offline": {vars: vars{"HF_HUB_CACHE": "/c", "TRANSFORMERS_OFFLINE": "1"}, want: environment{cacheDir: "/c", offline: true}},
		"hub's word first":     {vars: vars{"HF_HUB_CACHE": "/c", "HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "1"}, want: environment{cacheDir: "/c"}},
		"no saved token":       {vars: vars{"HF_HOME": home, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, want: environment{cacheDir: home + "/hub"}},
		"no given token":       {vars: vars{"HF_HUB_CACHE": "/c", "HF_TOKEN": "given", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "yes"}, want: environment{cacheDir: "/c"}},
		"timeout":              {vars: vars{"HF_HUB_CACHE": "/c", "HF_HUB_DOWNLOAD_TIMEOUT": "60"}, want: environment{cacheDir: "/c", stallTimeout: time.Minute}},
		"no home":              {wantErr: "set HF_HOME"},
		"bad endpoint":         {vars: vars{"HOME": "/h", "HF_ENDPOINT": "mirror.example"}, wantErr: "HF_ENDPOINT"},
		"bad token":            {vars: vars{"HOME": "/h", "HF_TOKEN": "a\nb"}, wantErr: "HF_TOKEN"},
		"bad timeout":          {vars: vars{"HOME": "/h", "HF_HUB_DOWNLOAD_TIMEOUT": "soon"}, wantErr: "HF_HUB_DOWNLOAD_TIMEOUT"},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := readEnvironment("", func(key string) string { return tc.vars[key] })
			if tc.wantErr != "" {
				assertOneLine(t, err, tc.wantErr)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, "https://huggingface.co", got.endpoint.String())
			got.endpoint, tc.want.hub = nil, HuggingFace
			assert.Equal(t, tc.want, got)
		})
	}
}
