package hub

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/safetensors"
)

func weightsOf(data string) string {
	return string(safetensors.Encode(map[string]safetensors.Tensor{"w": {DType: safetensors.I8, Shape: []uint64{uint64(len(data))}, Data: []byte(data)}}))
}

func realisticFiles() map[string]string {
	files := shardedFiles("2.safetensors")
	files["1.safetensors"], files["2.safetensors"] = weightsOf("one"), weightsOf("two")
	files["chat_template.jinja"], files[toolTemplate] = "{{ messages }}<think>", "{{ tools }}"
	return files
}

func TestATruncatedFileIsFetchedAgain(t *testing.T) {
	for name, content := range realisticFiles() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hub := newMockHub(t, realisticFiles())
			path := filepath.Join(hub.mustResolve(realisticFiles()), name)
			for _, size := range []int{0, len(content) / 2, len(content) - 1} {
				require.NoError(t, os.Truncate(path, int64(size)))
				hub.env["HF_HUB_OFFLINE"] = "1"
				_, err := hub.resolve()
				assertOneLine(t, err, path+" is truncated")

				hub.env["HF_HUB_OFFLINE"] = ""
				hub.takeRequests("")
				hub.mustResolve(realisticFiles())
				for _, request := range hub.takeRequests("GET") {
					assert.Equal(t, "GET "+name, request)
				}
			}
		})
	}
}

func TestATruncatedFileIsNamedWhenTheHubIsDown(t *testing.T) {
	files := modelFiles()
	files[weightsFile] = weightsOf("all")
	hub := newMockHub(t, files)
	path := filepath.Join(hub.mustResolve(files), weightsFile)
	require.NoError(t, os.Truncate(path, 20))
	hub.server.Close()
	_, err := hub.resolve()
	assertOneLine(t, err, path+" is truncated")
	assert.ErrorIs(t, err, ErrUnavailable)
}

func TestAnEditInTheCacheIsKept(t *testing.T) {
	hub := newMockHub(t, realisticFiles())
	dir := hub.mustResolve(realisticFiles())
	want := realisticFiles()
	want[configFile], want[tokenizerFile], want["1.safetensors"] = `{}`, strings.Repeat(" ", 99)+`{}`, weightsOf("1")
	want["chat_template.jinja"] = "{{ messages }}!"
	for name, content := range want {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	hub.mustResolve(want)
}
