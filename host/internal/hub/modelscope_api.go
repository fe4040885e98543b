package hub

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// maxModelScopeEntries is the length at which ModelScope cuts a listing short, without saying so.
const maxModelScopeEntries = 3000

// modelScopeListing is a [remote] that holds ModelScope's list of one revision's
// files. The list names no commit, so only each file's hash guards against a
// push during the download.
type modelScopeListing struct {
	client   *client
	revision string
	files    map[string]remoteFile
}

// listModelScope asks for a revision's files: once and briefly if the cache can serve instead.
func (c *client) listModelScope(ctx context.Context, revision string, haveFallback bool) (modelScopeListing, error) {
	listing := modelScopeListing{client: c, revision: revision}
	address := listing.address("repo/files", url.Values{"Recursive": {"True"}})
	if haveFallback {
		ctx, cancel := context.WithTimeout(ctx, c.timing.check)
		defer cancel()
		err := c.do(ctx, http.MethodGet, address, 0, listing.read)
		return listing, err
	}
	err := c.retry(ctx, "the list of files", func() (bool, error) {
		return false, c.do(ctx, http.MethodGet, address, 0, listing.read)
	})
	return listing, err
}

func (l *modelScopeListing) read(_ *http.Response, body io.Reader) error {
	data, err := io.ReadAll(io.LimitReader(body, maxListing))
	if err != nil {
		return err
	}
	var answer struct {
		Message string
		Data    struct {
			Files []struct {
				Path, Type, Sha256 string
				Size               int64
			}
		}
	}
	host := l.client.endpoint.Host
	switch err := json.Unmarshal(data, &answer); {
	case err != nil:
		return fmt.Errorf("%s sent no list of files, so it is not ModelScope; check MODELSCOPE_ENDPOINT and any proxy", host)
	case len(answer.Data.Files) == 0:
		return fmt.Errorf("%s lists no files of %s at revision %s, and says %.200q; check the name and the revision", host, l.client.repo, l.revision, answer.Message)
	case len(answer.Data.Files) >= maxModelScopeEntries:
		return fmt.Errorf("%s has more files than the %d that ModelScope lists at once; download it with ModelScope's client and give its folder", l.client.repo, maxModelScopeEntries)
	}
	l.files = make(map[string]remoteFile)
	for _, file := range answer.Data.Files {
		if file.Type != "tree" {
			l.files[file.Path] = remoteFile{name: file.Path, commit: stagedCommit, hash: strings.ToLower(file.Sha256), size: file.Size}
		}
	}
	return nil
}

func (l modelScopeListing) address(route string, query url.Values) string {
	address := l.client.endpoint.JoinPath("api/v1/models", l.client.repo, route)
	query.Set("Revision", l.revision)
	address.RawQuery = query.Encode()
	return address.String()
}

func (l modelScopeListing) fileURL(_, name string) string {
	return l.address("repo", url.Values{"FilePath": {name}})
}

func (l modelScopeListing) list(context.Context, string) []string {
	return slices.Sorted(maps.Keys(l.files))
}

func (l modelScopeListing) statOnce(_ context.Context, _, name string) (remoteFile, error) {
	file, ok := l.files[name]
	switch {
	case !ok:
		return remoteFile{}, &statusError{status: http.StatusNotFound, code: "EntryNotFound"}
	case !hashPattern.MatchString(file.hash): // It becomes a file name.
		return remoteFile{}, fmt.Errorf("%s lists %s without its SHA-256; check MODELSCOPE_ENDPOINT and any proxy", l.client.endpoint.Host, name)
	}
	return file, nil
}
