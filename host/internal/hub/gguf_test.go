package hub

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/internal/testing/gguftest"
)

const firstPart, secondPart = "Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"

func ggufFiles() map[string]string {
	named := func(name string) string {
		return string(gguftest.Llama().With(map[string]any{"general.name": name}).Bytes())
	}
	first, second := gguftest.Llama().Split()
	codebook := gguftest.Llama()
	codebook.Tensors[0].Type = 20
	return map[string]string{
		"tiny-Q4_K_M.gguf": named("m"), "tiny.q4_k_s.gguf": named("s"), "tiny-F16.gguf": named("f"), "tiny-BF16.gguf": named("b"),
		"mmproj-F16.gguf": "", firstPart: string(first.Bytes()), secondPart: string(second.Bytes()),
		"tiny-IQ4_NL.gguf": string(codebook.Bytes()), "README.md": "",
	}
}

func onBothHubs(t *testing.T, test func(t *testing.T, hub *mockHub)) {
	t.Run("ModelScope", func(t *testing.T) { test(t, newModelScope(t, ggufFiles())) })
	t.Run("Hugging Face", func(t *testing.T) {
		hub := newMockHub(t, ggufFiles())
		hub.setIntercept(func(w http.ResponseWriter, r *http.Request) bool {
			var siblings []map[string]string
			for name := range ggufFiles() {
				siblings = append(siblings, map[string]string{"rfilename": name})
			}
			return listing(r) != "" && json.NewEncoder(w).Encode(map[string]any{"siblings": siblings}) == nil
		})
		test(t, hub)
	})
}

func TestAChoiceDownloadsOnlyItsOwnFilesOnce(t *testing.T) {
	choices := map[string]string{
		":Q4_K_M": "tiny-Q4_K_M.gguf", ":Q4_K_S": "tiny.q4_k_s.gguf", ":f16": "tiny-F16.gguf", "/tiny-BF16.gguf": "tiny-BF16.gguf", ":Q8_0": firstPart,
	}
	onBothHubs(t, func(t *testing.T, hub *mockHub) {
		for _, pass := range []string{"first", "cached", "offline"} {
			if pass == "offline" {
				hub.env["HF_HUB_OFFLINE"] = "1"
			}
			for choice, name := range choices {
				path, err := Resolve(t.Context(), testRepo+choice, hub.options())
				require.NoError(t, err, "%s %s", pass, choice)
				assert.True(t, strings.HasSuffix(path, "/"+name), path)
				for _, request := range hub.takeRequests("GET") {
					assert.Equal(t, "first", pass)
					assert.Contains(t, gguf.Parts(name), strings.TrimPrefix(request, "GET "))
				}
			}
		}
		models, err := List(hub.options().Getenv)
		require.NoError(t, err)
		require.Len(t, models, 1)
		assert.True(t, models[0].Complete)
	})
}

func TestADamagedOrMissingPartIsFetchedAgain(t *testing.T) {
	onBothHubs(t, func(t *testing.T, hub *mockHub) {
		path, err := Pull(t.Context(), testRepo+":Q8_0", hub.options())
		require.NoError(t, err)
		second := gguf.Parts(path)[1]
		for _, damage := range []func() error{func() error { return os.Truncate(second, 200) }, func() error { return os.Remove(second) }} {
			require.NoError(t, damage())
			_, err = Resolve(t.Context(), testRepo+":Q8_0", hub.options())
			require.NoError(t, err)
			data, err := os.ReadFile(second)
			require.NoError(t, err)
			assert.Equal(t, ggufFiles()[secondPart], string(data))
		}
	})
}

func TestABadChoiceIsRefusedWithNothingStored(t *testing.T) {
	onBothHubs(t, func(t *testing.T, hub *mockHub) {
		opts := hub.options()
		opts.BeforeGGUF = func(_ context.Context, header *gguf.File) error { return errors.New("no to " + header.Paths[0]) }
		for choice, want := range map[string]string{
			"":        "choose one by its quantization",
			":Q5_K_M": "has no GGUF file for Q5_K_M; it has " + firstPart + ", tiny-BF16.gguf",
			":IQ4_NL": `acme/tiny/tiny-IQ4_NL.gguf: tensor "token_embd.weight" has type IQ4_NL`,
			":F16":    "no to acme/tiny/tiny-F16.gguf",
		} {
			_, err := Resolve(t.Context(), testRepo+choice, opts)
			assertOneLine(t, err, want)
		}
		models, err := List(opts.Getenv)
		require.NoError(t, err)
		for _, m := range models {
			assert.Zero(t, m.Bytes)
		}
	})
}

func TestAMirrorWithoutAListNeedsTheFilesName(t *testing.T) {
	hub := newMockHub(t, ggufFiles())
	_, err := Resolve(t.Context(), testRepo+":Q4_K_M", hub.options())
	assertOneLine(t, err, "give a file's own")
	_, err = Resolve(t.Context(), testRepo+":"+firstPart, hub.options())
	assert.NoError(t, err)
}

func TestLocalGGUFFilesAreFoundByAnyOfTheirNames(t *testing.T) {
	dir, files := t.TempDir(), ggufFiles()
	files["blob"] = files["tiny-F16.gguf"]
	writeFiles(t, dir, files)
	for given, want := range map[string]string{"/blob": "blob", "/" + secondPart: firstPart, "/Q8_0": firstPart, ":Q4_K_M": "tiny-Q4_K_M.gguf"} {
		got, err := Resolve(t.Context(), dir+given, Options{})
		require.NoError(t, err)
		assert.Equal(t, filepath.Join(dir, want), got)
	}
	for given, want := range map[string]string{"": "choose one", "/absent.gguf": "does not exist", ":Q2_K": "no GGUF file for Q2_K"} {
		_, err := Resolve(t.Context(), dir+given, Options{})
		assertOneLine(t, err, want)
	}
}
