package media

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
)

const (
	// fetchTimeout bounds one image's whole download, with its redirects.
	fetchTimeout = 20 * time.Second
	maxRedirects = 5
)

func (l *Loader) allowDomains(domains []string) error {
	for _, domain := range domains {
		parsed, err := url.Parse("//" + domain)
		if err != nil || domain == "" || parsed.Host != domain || strings.ContainsAny(domain, "*,") {
			return fmt.Errorf("%q is not a host. List each in full, as in images.example.com or images.example.com:8443", domain)
		}
		l.domains = append(l.domains, strings.ToLower(domain))
	}
	return nil
}

// check refuses a URL that is not on an allowed host. An entry without a port allows every port.
func (l *Loader) check(u *url.URL) error {
	port, web := map[string]string{"http": "80", "https": "443"}[u.Scheme]
	if !web {
		return errors.New("its server redirects to a URL that is not http or https")
	}
	host := strings.ToLower(u.Host)
	if u.Port() != "" {
		host, port = strings.TrimSuffix(host, ":"+u.Port()), u.Port()
	}
	if !slices.Contains(l.domains, host) && !slices.Contains(l.domains, host+":"+port) {
		return fmt.Errorf("the host %.260q is not in --allowed-media-domains. Send the image as a data URL", u.Host)
	}
	return nil
}

func (l *Loader) fetch(ctx context.Context, u *url.URL) ([]byte, error) {
	if err := l.check(u); err != nil {
		return nil, err
	}
	timed, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	data, err := l.get(timed, u)
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case err != nil && timed.Err() != nil:
		return nil, fmt.Errorf("its download took more than %v", l.timeout)
	}
	return data, err
}

func (l *Loader) get(ctx context.Context, u *url.URL) ([]byte, error) {
	client := http.Client{Transport: l.transport, CheckRedirect: func(next *http.Request, before []*http.Request) error {
		if len(before) > maxRedirects {
			return fmt.Errorf("it has more than %d redirects", maxRedirects)
		}
		next.Header.Del("Referer") // The first URL may be signed.
		return l.check(next.URL)
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, u.String(), nil)
	if err != nil {
		return nil, withoutURL(err)
	}
	request.Header.Set("User-Agent", "belay")
	request.Header.Set("Accept", "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1")
	response, err := client.Do(request)
	if err != nil {
		return nil, fmt.Errorf("its download failed: %w", withoutURL(err))
	}
	defer func() { _ = response.Body.Close() }()
	switch {
	case response.StatusCode != http.StatusOK:
		return nil, fmt.Errorf("its server answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	case response.ContentLength > MaxBytes:
		return nil, errTooManyBytes
	}
	return readBody(ctx, response.Body)
}

// readBody counts a body's memory as it arrives, since its stated length may be absent.
func readBody(ctx context.Context, body io.Reader) ([]byte, error) {
	var data []byte
	for {
		if len(data) == cap(data) {
			room := min(max(2*len(data), 64<<10), MaxBytes+1)
			if err := hold(ctx, room-len(data)); err != nil {
				return nil, err
			}
			data = append(make([]byte, 0, room), data...)
		}
		n, err := body.Read(data[len(data):cap(data)])
		switch data = data[:len(data)+n]; {
		case len(data) > MaxBytes:
			return nil, errTooManyBytes
		case errors.Is(err, io.EOF):
			budget.FromContext(ctx).Release(int64(cap(data) - len(data)))
			return slices.Clone(data), nil
		case err != nil:
			return nil, fmt.Errorf("its download failed: %w", err)
		}
	}
}
