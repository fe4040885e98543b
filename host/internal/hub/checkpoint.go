package hub

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// ModelSlim, Huawei's quantizer, writes a description of its tensors, and gives
// the weights names of its own. Older releases add the scheme to all these names.
const (
	descriptionFile    = "quant_model_description.json"
	descriptionPattern = "quant_model_description*.json"
	modelSlimPattern   = "quant_model_weight*.safetensors"
	indexSuffix        = ".index.json"
)

// usualDescriptions and usualModelSlimWeights list the names that are tried on a
// mirror that does not list files.
func usualDescriptions() []string {
	return []string{descriptionFile, "quant_model_description_w8a8.json", "quant_model_description_w8a8_dynamic.json"}
}

func usualModelSlimWeights() (names []string) {
	for _, ending := range []string{"s", "", "_w8a8", "_w8a8_dynamic", "_w4a8_dynamic"} {
		name := strings.Replace(modelSlimPattern, "*", ending, 1)
		names = append(names, name, name+indexSuffix)
	}
	return names
}

// checkpoint names the files of a model that a plugin reads its tensors from.
type checkpoint struct {
	// descriptions is empty unless ModelSlim wrote the checkpoint.
	descriptions []string
	// indexes has the file that lists the weights. More than one is an error.
	indexes []string
	// weights is set if there is no index.
	weights []string
}

// findCheckpoint chooses among the files of a repository or a snapshot. ModelSlim's
// weights beat the usual ones, since a copy of the original's index may be there too.
func findCheckpoint(files []string) checkpoint {
	c := checkpoint{descriptions: matching(files, descriptionPattern)}
	indexes, weights := matching(files, modelSlimPattern+indexSuffix), matching(files, modelSlimPattern)
	switch quantized := len(c.descriptions) > 0; {
	case quantized && len(indexes) > 0:
		c.indexes = indexes
	case quantized && len(weights) > 0:
		c.weights = withMissingShard(weights)
	case slices.Contains(files, weightsFile):
		c.weights = []string{weightsFile}
	case slices.Contains(files, indexFile):
		c.indexes = []string{indexFile}
	}
	return c
}

var shardPattern = regexp.MustCompile(`^(.*)-\d{5}-of-(\d{5})\.safetensors$`)

// withMissingShard adds the first shard that the others' numbers call for, if one is
// missing. Without an index, nothing else shows that a download was interrupted.
func withMissingShard(shards []string) []string {
	match := shardPattern.FindStringSubmatch(shards[0])
	if match == nil {
		return shards
	}
	count, _ := strconv.Atoi(match[2]) // It is five digits.
	for i := range count {
		name := fmt.Sprintf("%s-%05d-of-%05d.safetensors", match[1], i+1, count)
		if _, found := slices.BinarySearch(shards, name); !found {
			return append(shards, name)
		}
	}
	return shards
}

// matching returns the files that match a pattern, sorted. None is in a subfolder.
func matching(files []string, pattern string) (matches []string) {
	for _, name := range files {
		if ok, _ := path.Match(pattern, name); ok { // The patterns are well formed.
			matches = append(matches, name)
		}
	}
	slices.Sort(matches)
	return slices.Compact(matches)
}
