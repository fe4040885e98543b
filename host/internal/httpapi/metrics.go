package httpapi

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

// finishAbort is the finish reason of a sample whose request ended before it did.
const finishAbort = "abort"

// metrics holds what the handler measures itself. The names and buckets under
// "vllm:" are vLLM's, so that the figures of a mixed fleet add up.
type metrics struct {
	handler            http.Handler
	requests, finished *prometheus.CounterVec

	firstToken, interToken, oldInterToken, perToken prometheus.Observer
	total, queue, inference, prefill, decode        prometheus.Observer
	promptTokens, outputTokens                      prometheus.Observer
}

func newMetrics(engine *host.Engine, shared *budget.Budget, model string) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	labelled := prometheus.WrapRegistererWith(prometheus.Labels{"model_name": model, "engine": "0"}, registry)
	labelled.MustRegister(newEngineCollector(engine))

	factory := promauto.With(labelled)
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "belay_request_memory_bytes", Help: "Memory that open requests hold, of --max-request-memory."},
		func() float64 { return float64(shared.Used()) })
	histogram := func(name, help string, buckets []float64) prometheus.Observer {
		return factory.NewHistogram(prometheus.HistogramOpts{Name: "vllm:" + name, Help: help, Buckets: buckets})
	}
	first := []float64{0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560}
	gap := []float64{0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80}
	span := []float64{0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680}
	length := lengthBuckets(engine.Info().Config.MaxModelLen)

	m := &metrics{
		handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}),
		requests: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "belay_http_requests_total", Help: "HTTP requests, by route and status."}, []string{"route", "status"}),
		finished: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vllm:request_success_total", Help: "Samples that have ended, by reason."}, []string{"finished_reason"}),

		firstToken:    histogram("time_to_first_token_seconds", "Time from a request's arrival to a sample's first token.", first),
		interToken:    histogram("inter_token_latency_seconds", "Time between a sample's outputs.", gap),
		oldInterToken: histogram("time_per_output_token_seconds", "The former name of vllm:inter_token_latency_seconds.", gap),
		perToken:      histogram("request_time_per_output_token_seconds", "A sample's mean time per token after the first.", gap),
		total:         histogram("e2e_request_latency_seconds", "Time from a request's arrival to a sample's last token.", span),
		queue:         histogram("request_queue_time_seconds", "Time that a sample waited for its first step.", span),
		inference:     histogram("request_inference_time_seconds", "Time from a sample's first step to its last token.", span),
		prefill:       histogram("request_prefill_time_seconds", "Time from a sample's first step to its first token.", span),
		decode:        histogram("request_decode_time_seconds", "Time from a sample's first token to its last.", span),
		promptTokens:  histogram("request_prompt_tokens", "Tokens in a finished sample's prompt.", length),
		outputTokens:  histogram("request_generation_tokens", "Tokens in a finished sample's output.", length),
	}
	for _, reason := range []host.FinishReason{host.FinishStop, host.FinishLength, host.FinishError, finishAbort} {
		m.finished.WithLabelValues(string(reason))
	}
	return m
}

// lengthBuckets returns 1, 2, 5, 10, 20, 50 and so on, up to limit.
func lengthBuckets(limit int) (buckets []float64) {
	for scale := 1; ; scale *= 10 {
		for _, digit := range []int{1, 2, 5} {
			if digit*scale > limit {
				return buckets
			}
			buckets = append(buckets, float64(digit*scale))
		}
	}
}

// ServeMetrics answers with the Prometheus metrics.
func (s *Service) ServeMetrics(x *Exchange) error {
	s.metrics.handler.ServeHTTP(x.w, x.Request)
	return nil
}

func (m *metrics) countRequest(route string, status int) {
	m.requests.WithLabelValues(route, strconv.Itoa(status)).Inc()
}

// stopwatch times the samples of one request. It goes by the engine's clock
// readings, so a slow client does not show as a slow model.
type stopwatch struct {
	*metrics
	arrived    time.Time
	samples    []lap
	unfinished int
}

type lap struct {
	tokens    int
	lastToken time.Time
}

func (m *metrics) newStopwatch(arrived time.Time, samples int) *stopwatch {
	return &stopwatch{metrics: m, arrived: arrived, samples: make([]lap, samples), unfinished: samples}
}

func (w *stopwatch) observe(piece host.Output) {
	sample, t := &w.samples[piece.Index], piece.Timing
	if len(piece.Tokens) > 0 {
		if sample.tokens == 0 {
			w.firstToken.Observe(t.FirstToken.Sub(w.arrived).Seconds())
		} else {
			gap := t.LastToken.Sub(sample.lastToken).Seconds()
			w.interToken.Observe(gap)
			w.oldInterToken.Observe(gap)
		}
		sample.tokens, sample.lastToken = sample.tokens+len(piece.Tokens), t.LastToken
	}
	if piece.FinishReason == "" {
		return
	}
	w.unfinished--
	w.finished.WithLabelValues(string(piece.FinishReason)).Inc()
	if piece.Err == nil {
		w.observeSample(w.arrived, t, len(piece.PromptTokens), sample.tokens)
	}
}

// observeSample records a sample that has succeeded, of a request that came at arrived.
func (m *metrics) observeSample(arrived time.Time, t host.Timing, prompt, output int) {
	decoding := t.LastToken.Sub(t.FirstToken).Seconds()
	m.total.Observe(t.LastToken.Sub(arrived).Seconds())
	m.queue.Observe(t.Scheduled.Sub(t.Arrived).Seconds())
	m.inference.Observe(t.LastToken.Sub(t.Scheduled).Seconds())
	m.prefill.Observe(t.FirstToken.Sub(t.Scheduled).Seconds())
	m.decode.Observe(decoding)
	if output > 1 {
		m.perToken.Observe(decoding / float64(output-1))
	}
	m.promptTokens.Observe(float64(prompt))
	m.outputTokens.Observe(float64(output))
}

// stop counts the samples that have not ended as aborted.
func (w *stopwatch) stop() {
	w.finished.WithLabelValues(finishAbort).Add(float64(w.unfinished))
}
