package hub

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// modelSlimFiles returns a model with these files in place of its weights. An index
// names all the safetensors files.
func modelSlimFiles(names ...string) map[string]string {
	files, shards := without(modelFiles(), weightsFile), map[string]string{}
	for _, name := range names {
		files[name] = `{"a.weight":"W8A8"}`
		if isWeights(name) {
			files[name], shards[name] = weightsOf(name), name
		}
	}
	index, _ := json.Marshal(map[string]any{"weight_map": shards})
	for _, name := range matching(names, "*"+indexSuffix) {
		files[name] = string(index)
	}
	return files
}

// newListingHub returns a hub that also lists its files.
func newListingHub(t *testing.T, files map[string]string) *mockHub {
	var siblings []string
	for name := range files {
		siblings = append(siblings, fmt.Sprintf(`{"rfilename":%q}`, name))
	}
	hub := newMockHub(t, files)
	hub.setIntercept(func(w http.ResponseWriter, r *http.Request) bool {
		if listing(r) != "" {
			_, _ = fmt.Fprintf(w, `{"siblings":[%s]}`, strings.Join(siblings, ","))
		}
		return listing(r) != ""
	})
	return hub
}

const (
	firstShard  = "quant_model_weights-00001-of-00002.safetensors"
	secondShard = "quant_model_weights-00002-of-00002.safetensors"
	shardsIndex = "quant_model_weights.safetensors.index.json"
)

func TestAModelSlimRepositoryIsFetchedAndKeptWhole(t *testing.T) {
	for name, tc := range map[string]struct {
		files        []string
		needsListing bool
	}{
		"index":           {files: []string{descriptionFile, shardsIndex, firstShard, secondShard, "mtp.safetensors"}},
		"one file":        {files: []string{descriptionFile, "quant_model_weights.safetensors"}},
		"older names":     {files: []string{"quant_model_description_w8a8.json", "quant_model_weight_w8a8.safetensors"}},
		"older index":     {files: []string{descriptionFile, "quant_model_weight_w8a8_dynamic.safetensors.index.json", "quant_model_weight_w8a8_dynamic-00001-of-00001.safetensors"}},
		"the usual names": {files: []string{descriptionFile, weightsFile}},
		"no index":        {files: []string{descriptionFile, firstShard, secondShard}, needsListing: true},
		"unusual names":   {files: []string{"quant_model_description_v2.json", "quant_model_weight_v2.safetensors"}, needsListing: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			want := modelSlimFiles(tc.files...)
			served := maps.Clone(want)
			served[indexFile] = `{"weight_map":{"a":"the-original.safetensors"}}`
			served["optional/quarot.safetensors"], served["quant_model_weights/../../x.safetensors"] = "unread", "unread"
			if !tc.needsListing {
				newMockHub(t, served).mustResolve(want)
			}
			hub := newListingHub(t, served)
			dir := hub.mustResolve(want)
			hub.takeRequests("")
			hub.mustResolve(want)
			assert.Equal(t, []string{"HEAD config.json"}, hub.takeRequests(""))
			hub.env["HF_HUB_OFFLINE"] = "1"
			hub.mustResolve(want)

			hub.env["HF_HUB_OFFLINE"] = ""
			for _, file := range tc.files {
				require.NoError(t, os.Truncate(filepath.Join(dir, file), 9))
				hub.mustResolve(want)
				assert.Equal(t, []string{"GET " + file}, slices.Compact(hub.takeRequests("GET")))
				if !strings.HasSuffix(file, indexSuffix) {
					require.NoError(t, os.Remove(filepath.Join(dir, file)))
					hub.mustResolve(want)
				}
			}
		})
	}
}

func TestAnIncompleteModelSlimRepositoryGetsOneClearLine(t *testing.T) {
	const otherIndex = "quant_model_weight_w8a8.safetensors.index.json"
	for want, files := range map[string][]string{
		"has no " + secondShard:                        {descriptionFile, firstShard},
		"but no " + descriptionFile:                    {shardsIndex, firstShard, secondShard},
		"shows no quant_model_weight*.safetensors and": {descriptionFile},
		otherIndex + " and " + shardsIndex:             {descriptionFile, shardsIndex, otherIndex, firstShard, secondShard},
	} {
		hub := newListingHub(t, modelSlimFiles(files...))
		_, err := hub.resolve()
		assertOneLine(t, err, want)
		assert.NotContains(t, strings.Join(hub.takeRequests("GET"), ",")+",", ".safetensors,")
	}
}

func TestQuantizedWeightsWithoutADescriptionAreLeftBesideOrdinaryOnes(t *testing.T) {
	files := modelFiles()
	files["quant_model_weights.safetensors"] = "unread"
	newListingHub(t, files).mustResolve(modelFiles())
}
