# The peer of laplace.py, run in a folder with the compiled template and the data.
# It answers each line of parameters with the evidence, its gradient and the seconds.
suppressMessages({library(TMB); library(Matrix)})
dyn.load(dynlib("laplace"))

count <- as.integer(commandArgs(TRUE)[1])
y <- scan("counts.txt", quiet = TRUE)
n <- length(y)
edges <- matrix(scan("edges.txt", quiet = TRUE), ncol = 2, byrow = TRUE) + 1
links <- sparseMatrix(c(edges), c(edges[, 2:1]), x = 1, dims = c(n, n))
unit <- sparseMatrix(1:n, 1:n, x = 1)
data <- list(y = y, L = unit * rowSums(links) - links, I = unit, flag = 1)
model <- MakeADFun(
  data, list(p = rep(0, count), x = rep(0, n)), random = "x", DLL = "laplace",
  random.start = expression(last.par[random]), silent = TRUE
)
if (count > 2) {
  model <- normalize(model, flag = "flag")
  constant <- 0
} else {
  constant <- c(determinant(forceSymmetric(data$L + 0.1 * unit))$modulus) / 2
  constant <- constant - n / 2 * log(2 * pi)
}

input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  p <- scan(text = line, quiet = TRUE)
  start <- Sys.time()
  result <- c(constant - model$fn(p), -model$gr(p))
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  cat(sprintf("%.17g", c(result, seconds)), "\n")
  flush(stdout())
}
