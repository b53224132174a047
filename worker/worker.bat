@echo off
rem Runs kit.py from cmd, with the first Python that is new enough.
rem Windows has a "python" that only opens its store, so each one is tried, not just looked for.
setlocal
set "NEW_ENOUGH=import sys; sys.exit(sys.version_info[1] in range(10))"
set "FOUND=python"
python -c "%NEW_ENOUGH%" >nul 2>nul
if %errorlevel% equ 0 goto run
set "FOUND=py"
py -c "%NEW_ENOUGH%" >nul 2>nul
if %errorlevel% equ 0 goto run
echo nbdist needs Python 3.10 or later. Install it with  winget install Python.Python.3.12
if "%~1"=="" pause
exit /b 1

:run
%FOUND% "%~dp0kit.py" %*
set "RESULT=%errorlevel%"
rem A window that a double click opened would close on the error.
if "%~1"=="" if not "%RESULT%"=="0" pause
exit /b %RESULT%
