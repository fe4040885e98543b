package media

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
)

// Loader gets the images that URLs name. It always reads a data URL, and others only
// where it has been allowed to. It is safe for concurrent use.
type Loader struct {
	domains []string
	// folders has the allowed folder's absolute path, as given and with its links
	// resolved. It is empty if there is none.
	folders   []string
	transport http.RoundTripper
	timeout   time.Duration
}

// NewLoader returns a loader that may fetch from the hosts in domains, and read the
// files under folder unless that is empty.
func NewLoader(domains []string, folder string) (*Loader, error) {
	l := &Loader{transport: http.DefaultTransport, timeout: fetchTimeout}
	if err := l.allowDomains(domains); err != nil {
		return nil, fmt.Errorf("--allowed-media-domains: %w", err)
	}
	if err := l.allowFolder(folder); err != nil {
		return nil, fmt.Errorf("--allowed-local-media-path: %w", err)
	}
	return l, nil
}

// Read returns the bytes that a URL names, and leaves them counted on the account. It
// may wait for a server, so the caller must not have a turn.
func (l *Loader) Read(ctx context.Context, address string) ([]byte, error) {
	const maxURLBytes = 16 << 10
	address = strings.TrimSpace(address)
	scheme, rest, _ := strings.Cut(address, ":")
	read := l.fetch
	switch strings.ToLower(scheme[:min(len(scheme), 8)]) {
	case "data":
		return readDataURL(ctx, rest)
	case "file":
		read = l.readFile
	case "http", "https":
	default:
		return nil, errors.New("its URL must begin with data:, http:, https: or file:, as in data:image/png;base64,…")
	}
	if len(address) > maxURLBytes {
		return nil, fmt.Errorf("its URL has more than %d bytes", maxURLBytes)
	}
	parsed, err := url.Parse(address)
	if err != nil {
		return nil, fmt.Errorf("its URL is malformed: %w", withoutURL(err))
	}
	return read(ctx, parsed)
}

// withoutURL keeps a URL, which may be long or hold a secret, out of messages and logs.
func withoutURL(err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		return wrapper.Err
	}
	return err
}

// readDataURL takes what follows "data:". It ignores the media type, which is often
// wrong, and takes base64 in either alphabet, wrapped or not, with or without padding.
func readDataURL(ctx context.Context, rest string) ([]byte, error) {
	kind, text, found := strings.Cut(rest, ",")
	if _, encoding, _ := strings.CutLast(kind, ";"); !found || !strings.EqualFold(strings.TrimSpace(encoding), "base64") {
		return nil, errors.New("a data URL must have the form data:image/png;base64,…")
	}
	if len(text) > 2*MaxBytes {
		return nil, errTooManyBytes
	}
	account := budget.FromContext(ctx)
	turn, err := account.Turn(ctx, time.Duration(len(text))*5*time.Nanosecond)
	if err != nil {
		return nil, err
	}
	defer turn.End()
	if text, err = url.PathUnescape(text); err != nil {
		return nil, fmt.Errorf("its data is not base64: %w", err)
	}
	text = strings.TrimRight(text, "=\r\n")
	encoding := base64.RawStdEncoding
	if strings.Contains(text, "-") || strings.Contains(text, "_") {
		encoding = base64.RawURLEncoding
	}
	data, err := encoding.DecodeString(text)
	if err != nil {
		return nil, fmt.Errorf("its data is not base64: %w", err)
	}
	return data, hold(ctx, len(data))
}

func hold(ctx context.Context, bytes int) error {
	return budget.FromContext(ctx).Hold(int64(bytes), "its images")
}
