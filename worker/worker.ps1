# Runs kit.py from PowerShell, with the first Python that is new enough.
$kit = Join-Path $PSScriptRoot 'kit.py'
# PowerShell reads 0,2 as a list, and would pass it on as two words.
$words = @($args | ForEach-Object { $_ -join ',' })
# Windows has a "python" that only opens its store, so each one is tried, not just looked for.
foreach ($python in 'python', 'py', 'python3') {
    if (-not (Get-Command $python -ErrorAction SilentlyContinue)) { continue }
    & $python -c 'import sys; sys.exit(sys.version_info < (3, 10))' *> $null
    if ($LASTEXITCODE -eq 0) {
        & $python $kit @words
        exit $LASTEXITCODE
    }
}
Write-Host 'nbdist needs Python 3.10 or later. Install it with  winget install Python.Python.3.12'
exit 1
