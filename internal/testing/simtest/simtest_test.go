//go:build linux

package simtest

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCTestsPassUnderTheSanitizers(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds the stand-in again, with the sanitizers")
	}
	t.Parallel()
	_, err := hashSources(sourceDir()) // so that go test sees what this test depends on
	require.NoError(t, err)
	output, err := exec.Command("make", "-s", "-C", sourceDir(), "test").CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "tests passed")
}

func TestEachSymbolIsInTheLibraryWhereCANNHasIt(t *testing.T) {
	t.Parallel()
	split := exporters(t, Build(t))
	var legacy map[string][]string
	if !testing.Short() {
		legacy = exporters(t, BuildLegacy(t))
	}
	for _, tc := range []struct {
		split, legacy string
		symbols       []string
	}{
		{"libacl_rt.so", "libascendcl.so", []string{"belaySimMarker", "belaySimCounter", "aclInit", "aclrtMalloc", "aclmdlRICaptureBegin"}},
		{"libhccl.so", "libhccl.so", []string{"HcclGetRootInfo", "HcclAllReduce", "HcclAllGather"}},
		{"libnnopbase.so", "libnnopbase.so", []string{"aclCreateTensor", "aclDestroyAclOpExecutor"}},
		{"libopapi_math.so", "libopapi.so", []string{"aclnnInplaceCopy", "aclnnCast", "aclnnArgMax", "aclnnTopk", "aclnnLogSumExp"}},
		{"libopapi_nn.so", "libopapi.so", []string{"aclnnEmbedding", "aclnnScatterNdUpdate", "aclnnRmsNorm", "aclnnMatmul", "aclnnLogSoftmax"}},
		{"libopapi_transformer.so", "libopapi.so", []string{"aclnnRopeWithSinCosCache", "aclnnIncreFlashAttentionV4", "aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize"}},
	} {
		for _, symbol := range tc.symbols {
			assert.Equal(t, []string{tc.split}, split[symbol], symbol)
			if legacy != nil {
				assert.Equal(t, []string{tc.legacy}, legacy[symbol], symbol)
			}
		}
	}
}

func TestTheTransformerLibraryNeedsTheMathLibraryButHasNoLinkToIt(t *testing.T) {
	t.Parallel()
	library, err := elf.Open(filepath.Join(Build(t), "lib64", "libopapi_transformer.so"))
	require.NoError(t, err)
	defer func() { assert.NoError(t, library.Close()) }()
	links, err := library.ImportedLibraries()
	require.NoError(t, err)
	assert.NotContains(t, links, "libopapi_math.so")
	imports, err := library.ImportedSymbols()
	require.NoError(t, err)
	assert.Contains(t, imports, elf.ImportedSymbol{Name: "sim_op_contiguous"})
}

// exporters lists the libraries that define each symbol, and checks that each looks for the others beside itself.
func exporters(t *testing.T, home string) map[string][]string {
	t.Helper()
	entries, err := os.ReadDir(filepath.Join(home, "lib64"))
	require.NoError(t, err)
	found := map[string][]string{}
	for _, entry := range entries {
		library, err := elf.Open(filepath.Join(home, "lib64", entry.Name()))
		require.NoError(t, err)
		paths, err := library.DynString(elf.DT_RUNPATH)
		require.NoError(t, err)
		assert.Equal(t, []string{"$ORIGIN"}, paths, entry.Name())
		symbols, err := library.DynamicSymbols()
		require.NoError(t, err)
		for _, symbol := range symbols {
			if symbol.Section != elf.SHN_UNDEF {
				found[symbol.Name] = append(found[symbol.Name], entry.Name())
			}
		}
		require.NoError(t, library.Close())
	}
	return found
}
