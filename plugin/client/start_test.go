package client_test

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin/client"
)

// shortTempDir makes a fresh folder the parent of the socket folders.
func shortTempDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/tmp", "t")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	t.Setenv("TMPDIR", dir)
	return dir
}

func socketDirs(t *testing.T, parent string) []string {
	dirs, err := filepath.Glob(filepath.Join(parent, "belay-*"))
	require.NoError(t, err)
	return dirs
}

func TestFindListsEveryCandidateInOrder(t *testing.T) {
	first, second, current := t.TempDir(), t.TempDir(), t.TempDir()
	for _, path := range []string{
		first + "/belay-platform-npu", first + "/belay", first + "/belay-platform-",
		second + "/belay-platform-npu", second + "/belay-platform-cpu", current + "/belay-platform-here",
	} {
		require.NoError(t, os.WriteFile(path, nil, 0o600))
	}
	require.NoError(t, os.Symlink("nowhere", first+"/belay-platform-link"))
	t.Chdir(current)

	found, err := client.Find([]string{"", first, first + "/missing", second, first + "/"})
	require.EqualError(t, err, "plugin directory "+first+"/missing: no such file or directory")
	assert.Equal(t, []client.Candidate{
		{Name: "link", Path: first + "/belay-platform-link"},
		{Name: "npu", Path: first + "/belay-platform-npu"},
		{Name: "cpu", Path: second + "/belay-platform-cpu"},
		{Name: "npu", Path: second + "/belay-platform-npu"},
	}, found)
}

func TestEachUnusableCandidateHasItsOwnError(t *testing.T) {
	dir := shortTempDir(t)
	require.NoError(t, os.Symlink("nowhere", dir+"/link"))
	sh := func(body string) string { return script(t, 0o755, "#!/bin/sh\n"+body) }
	const greeting = "echo belay-platform revisions 3\n"
	const stall = 300 * time.Millisecond
	for _, c := range []struct {
		path string
		opts client.Options
		want string
	}{
		{path: dir + "/absent", want: "plugin %s does not exist"},
		{path: dir + "/link", want: "plugin %s is a link to nowhere, which does not exist"},
		{path: dir, want: "plugin %s is not a regular file"},
		{path: script(t, 0o644, ""), want: "plugin %s is not executable (mode 0644): run chmod +x on it"},
		{path: script(t, 0o757, ""), want: "plugin %s is writable by others (mode 0757): run chmod go-w on it"},
		{script(t, 0o755, "abc"), client.Options{SHA256: "00"}, // the digest is FIPS 180's example
			"plugin %s has the wrong checksum: its SHA-256 is ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad, not 00"},
		{path: script(t, 0o755, "text"), want: "%s is no Belay plugin: it is not a program for this machine"},
		{path: script(t, 0o755, "#!/no/such/loader\n"), want: "plugin %s cannot be run: its interpreter or dynamic loader does not exist"},
		{path: sh("echo first >&2; printf 'libhccl.so: not found' >&2; exit 127"), want: "plugin %s exited at once with status 127: libhccl.so: not found"},
		{path: sh("sleep 60 & exit 0"), want: "plugin %s exited at once with status 0"},
		{path: sh("kill -9 $$"), want: "plugin %s was ended at once by signal 9 (killed)"},
		{path: sh("echo usage: cat"), want: `%s is no Belay plugin: it printed "usage: cat" and no handshake`},
		{path: sh(greeting + "echo '1|3|tcp|nowhere|grpc'; sleep 60"), want: `%s is no Belay plugin: it offers a "tcp" address, not a Unix socket`},
		{sh("sleep 60"), client.Options{StartTimeout: stall}, "plugin %s hangs: no handshake within 300ms"},
		{path: sh("echo belay-platform revisions 5,6; echo '1|5|unix|nowhere|grpc'; sleep 60"),
			want: "plugin %s has no host API revision in common with this host: it serves [5 6] and the host offers [1 2 3 4]; upgrade whichever is older"},
		{self(t).Path, options("old plugin", 3),
			"plugin %s has no host API revision in common with this host: it serves [1 2] and the host offers [3]; drop --plugin-revision or set it to 2"},
		{self(t).Path, options("plugin", 5),
			"plugin %s has no host API revision in common with this host: it serves [1 2 3 4] and the host offers [5]; drop --plugin-revision or set it to 4"},
		{self(t).Path, client.Options{Env: environment("old plugin", "BELAY_PLUGIN_REVISIONS=3")},
			"plugin %s exited at once with status 1: client.test: BELAY_PLUGIN_REVISIONS=3 leaves none of this plugin's host API revisions [1 2]"},
	} {
		_, err := client.Start(t.Context(), client.Candidate{Path: c.path}, c.opts)
		assert.EqualError(t, err, fmt.Sprintf(c.want, c.path))
		assert.Empty(t, socketDirs(t, dir), c.want)
	}
}

func TestStartEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := client.Start(ctx, client.Candidate{Path: script(t, 0o755, "#!/bin/sh\nsleep 60")}, client.Options{})
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestHighestCommonRevisionWins(t *testing.T) {
	for _, c := range []struct {
		opts   client.Options
		want   int
		served []int
	}{
		{options("plugin"), 4, []int{1, 2, 3, 4}},
		{options("old plugin", 4, 3, 2, 1), 2, []int{1, 2}},
		{client.Options{Revisions: []int{1, 2}, Env: environment("plugin", "BELAY_PLUGIN_REVISIONS=3,1")}, 1, []int{1, 3}},
	} {
		plugin := start(t, c.opts)
		assert.Equal(t, c.want, plugin.Revision())
		assert.Equal(t, c.served, plugin.PluginRevisions())
	}
}

func TestPluginInheritsAllButSecretsAndGoPluginSettings(t *testing.T) {
	kept := []string{roleEnv + "=plugin", "GORACE=atexit_sleep_ms=0", "LD_LIBRARY_PATH=/vendor/lib", "ASCEND_RT_VISIBLE_DEVICES=2", "ftp_proxy=http://127.0.0.1:1", "ACME_MODE=x=y"}
	withheld := []string{
		"VLLM_API_KEY=s", "BELAY_API_KEY=s", "BELAY_PLUGIN_ATTACH=s", "HF_TOKEN=s", "HUGGING_FACE_HUB_TOKEN=s", "HF_TOKEN_PATH=/s",
		"HF_ENDPOINT=http://user:s@127.0.0.1:1", "HTTPS_PROXY=http://user:s@127.0.0.1:1", "http_proxy=user:s@127.0.0.1:1", "ALL_PROXY=socks5://s@127.0.0.1:1",
		"MODELSCOPE_API_TOKEN=s", "MODELSCOPE_ENDPOINT=http://user:s@127.0.0.1:1", "MODELSCOPE_DOMAIN=user:s@127.0.0.1:1", "PLUGIN_MULTIPLEX_GRPC=true",
	}
	for _, entry := range append(withheld, kept...) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	for _, c := range []struct {
		env  []string
		mode string
	}{{nil, "x=y"}, {append(os.Environ(), "ACME_MODE=given"), "given"}} {
		description, err := start(t, client.Options{Env: c.env}).Describe(t.Context())
		require.NoError(t, err)
		got := description.Architectures // where the fake puts its environment
		assert.Subset(t, got, append(kept[:5:5], "ACME_MODE="+c.mode))
		for _, entry := range withheld {
			assert.NotContains(t, got, entry)
		}
	}
}

func TestSocketFolderIsPrivateAndGoneOnceConnected(t *testing.T) {
	body := fmt.Sprintf("#!/bin/sh\nls -ld \"$PLUGIN_UNIX_SOCKET_DIR\"/.. >&2\nexec %q", self(t).Path)
	wrapper := script(t, 0o755, body)
	parent := shortTempDir(t)
	stale, fresh, foreign := parent+"/belay-plugin-1", parent+"/belay-plugin-2", parent+"/belay-plugin-notes"
	for _, dir := range []string{stale, fresh, foreign} {
		require.NoError(t, os.MkdirAll(dir+"/plugin-dir", 0o700))
	}
	for _, dir := range []string{stale, foreign} {
		require.NoError(t, os.Chtimes(dir, time.Time{}, time.Now().Add(-time.Hour)))
	}

	opts := options("plugin")
	opts.SHA256 = fmt.Sprintf("%X", sha256.Sum256([]byte(body)))
	c, err := client.Start(t.Context(), client.Candidate{Path: wrapper}, opts)
	require.NoError(t, err)
	assert.Equal(t, []string{fresh, foreign}, socketDirs(t, parent))
	_, err = c.Describe(t.Context())
	assert.NoError(t, err)
	require.NoError(t, c.Close())
	assert.Regexp(t, "^drwx------.* "+parent+"/belay-plugin-", c.StderrTail())
}

func TestStartsUnderATempDirTooLongForASocket(t *testing.T) {
	long := filepath.Join(t.TempDir(), strings.Repeat("d", 100))
	require.NoError(t, os.Mkdir(long, 0o700))
	t.Setenv("TMPDIR", long)
	_, err := start(t, options("plugin")).Describe(t.Context())
	require.NoError(t, err)
}

func TestPluginAcceptsNoConnectionWithoutTheHostsCertificate(t *testing.T) {
	// The wrapper moves the socket to where it stays after the start.
	dir := shortTempDir(t)
	wrapper := script(t, 0o755, fmt.Sprintf("#!/bin/sh\nPLUGIN_UNIX_SOCKET_DIR=%q exec %q", dir, self(t).Path))
	c, err := client.Start(t.Context(), client.Candidate{Path: wrapper}, options("plugin"))
	require.NoError(t, err)
	defer func() { assert.NoError(t, c.Close()) }()
	sockets, err := filepath.Glob(dir + "/plugin*")
	require.NoError(t, err)
	require.Len(t, sockets, 1)

	conn, err := tls.Dial("unix", sockets[0], &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"h2"}})
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	_, err = conn.Read(make([]byte, 1))
	require.ErrorContains(t, err, "certificate required")
}
